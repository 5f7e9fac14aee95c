# A boot sector that counts on the second disk. It reads sector 1, checks that it holds the count,
# and writes the next one. It prints "." to QEMU's debug console for each, or "!" and stops.
        .code16
        .set BUFFER, 0x8000
        .set DEBUG_CONSOLE, 0xe9

        xor %ax, %ax
        mov %ax, %es
        xor %esi, %esi
        sti
next:   movl $-1, %es:BUFFER
        mov $0x02, %ah
        call transfer
        cmp %esi, %es:BUFFER
        jne wrong
        inc %esi
        mov %esi, %es:BUFFER
        mov $0x03, %ah
        call transfer
        mov $'.', %al
        out %al, $DEBUG_CONSOLE
        hlt
        jmp next

# The BIOS reads (AH = 2) or writes (AH = 3) one sector, at cylinder 0, head 0, sector 2.
transfer:
        mov $1, %al
        mov $2, %cx
        mov $0x81, %dx
        mov $BUFFER, %bx
        int $0x13
        jc wrong
        ret

wrong:  mov $'!', %al
        out %al, $DEBUG_CONSOLE
        cli
        hlt

        .org 510
        .word 0xaa55
