/*
 * Sectors go through libgcrypt's XTS. It is chosen over OpenSSL 3.0 because it uses VAES, and takes
 * a new IV almost for free, which a request of 512-byte sectors needs many times.
 */
#include <sys/prctl.h>

#include "base/iov.h"
#include "bdev/layers/luks/internal.h"

/* plain64 counts in these, also where sectors are larger. */
#define IV_UNIT 512
/* The library locks this much in memory, and takes ordinary pages when that is used up. */
#define SECURE_POOL_BYTES (2 * MIB)

static void prepare_for_secrets(void)
{
    /* Round keys are also in registers and on stacks, so no choice of pages to dump would do. */
    ASSERT(prctl(PR_SET_DUMPABLE, 0) == 0);
    ASSERT(gcry_check_version(NULL));
    gcry_control(GCRYCTL_DISABLE_SECMEM_WARN);
    gcry_control(GCRYCTL_DISABLE_PRIV_DROP);
    gcry_control(GCRYCTL_AUTO_EXPAND_SECMEM, (unsigned)SECURE_POOL_BYTES);
    gcry_control(GCRYCTL_INIT_SECMEM, (unsigned)SECURE_POOL_BYTES);
    gcry_control(GCRYCTL_INITIALIZATION_FINISHED);
}

void *luks_secret_alloc(size_t bytes)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, prepare_for_secrets);
    return gcry_xcalloc_secure(1, bytes);
}

void luks_secret_free(void *secret)
{
    gcry_free(secret);
}

int luks_ciphers_open(struct luks *luks, const struct luks_key *key, struct error *error)
{
    int algorithm = key->length == LUKS_KEY_BYTES_MAX ? GCRY_CIPHER_AES256 : GCRY_CIPHER_AES128;

    for (unsigned i = 0; i < reactor_count; i++) {
        gcry_error_t failure =
            gcry_cipher_open(&luks->ciphers[i], algorithm, GCRY_CIPHER_MODE_XTS, GCRY_CIPHER_SECURE)
                ?: gcry_cipher_setkey(luks->ciphers[i], key->bytes, key->length);

        if (failure)
            return fail(error, -EIO, "cannot set up AES-XTS with a key of %u bits for '%s': %s",
                        8 * key->length, bdev_title(luks->bdev.base), gcry_strerror(failure));
    }
    return 0;
}

void luks_ciphers_close(struct luks *luks)
{
    for (unsigned i = 0; i < reactor_count; i++)
        gcry_cipher_close(luks->ciphers[i]);
}

static gcry_cipher_hd_t cipher_at(struct luks *luks, uint64_t offset)
{
    gcry_cipher_hd_t cipher = luks->ciphers[reactor_self->index];
    const uint64_t iv[2] = {luks->geometry.first_iv + offset / IV_UNIT};

    ASSERT(gcry_cipher_setiv(cipher, iv, sizeof(iv)) == 0);
    return cipher;
}

/* A place in a request's list of buffers. */
struct cursor {
    const struct iovec *iov;
    size_t skip;
};

/* Moves on to the buffer in which a sector starts. Returns NULL unless all of it lies there. */
static char *find_sector(struct cursor *cursor, size_t sector_bytes)
{
    while (cursor->skip >= cursor->iov->iov_len)
        cursor->skip -= cursor->iov++->iov_len;
    return likely(cursor->iov->iov_len - cursor->skip >= sector_bytes)
               ? (char *)cursor->iov->iov_base + cursor->skip
               : NULL;
}

void luks_encrypt(struct luks *luks, const struct bdev_io *io, char *ciphertext)
{
    size_t sector = luks->geometry.sector_bytes;
    struct cursor at = {io->iov};

    for (size_t done = 0; done < io->length; done += sector, at.skip += sector) {
        const char *whole = find_sector(&at, sector);
        char *own = ciphertext + done;

        if (!whole)
            iov_gather(own, at.iov, io->iov + io->iov_count - at.iov, at.skip, sector);
        ASSERT(!gcry_cipher_encrypt(cipher_at(luks, io->offset + done), own, sector, whole ?: own,
                                    sector));
    }
}

/*
 * On some CPUs the library keeps tweaks in its output meanwhile. A guest that looks learns nothing
 * of the key from those, and one that changes them garbles its own read.
 */
void luks_decrypt(struct luks *luks, const struct bdev_io *io, char *ciphertext)
{
    size_t sector = luks->geometry.sector_bytes;
    struct cursor at = {io->iov};

    for (size_t done = 0; done < io->length; done += sector, at.skip += sector) {
        char *whole = find_sector(&at, sector), *own = ciphertext + done;

        ASSERT(!gcry_cipher_decrypt(cipher_at(luks, io->offset + done), whole ?: own, sector, own,
                                    sector));
        if (!whole)
            iov_scatter(at.iov, io->iov + io->iov_count - at.iov, at.skip, own, sector);
    }
}
