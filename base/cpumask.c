#include "base/cpumask.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static const char digits[] = "0123456789abcdef";

static bool parse_hex(const char *text, cpu_set_t *cpus)
{
    if (text[0] == '0' && tolower((unsigned char)text[1]) == 'x')
        text += 2;

    unsigned first_cpu = 0;
    for (size_t i = strlen(text); i-- > 0; first_cpu += 4) {
        const char *digit = strchr(digits, tolower((unsigned char)text[i]));

        if (!digit || (digit != digits && first_cpu >= CPU_SETSIZE))
            return false;
        for (unsigned bit = 0; bit < 4; bit++)
            if ((digit - digits) & BIT(bit))
                CPU_SET(first_cpu + bit, cpus);
    }
    return true;
}

static bool parse_cpu(const char **text, unsigned long *cpu)
{
    char *end;

    *text += strspn(*text, " ");
    if (!isdigit((unsigned char)**text))
        return false;
    *cpu = strtoul(*text, &end, 10);
    *text = end + strspn(end, " ");
    return *cpu < CPU_SETSIZE;
}

static bool parse_list(const char *text, cpu_set_t *cpus)
{
    do {
        unsigned long first, last;

        text++;
        if (!parse_cpu(&text, &first))
            return false;
        last = first;
        if (*text == '-') {
            text++;
            if (!parse_cpu(&text, &last) || last < first)
                return false;
        }
        while (first <= last)
            CPU_SET(first++, cpus);
    } while (*text == ',');
    return strcmp(text, "]") == 0;
}

int cpumask_parse(const char *text, cpu_set_t *cpus, struct error *error)
{
    CPU_ZERO(cpus);
    if (!(text[0] == '[' ? parse_list(text, cpus) : parse_hex(text, cpus)))
        return fail(error, -EINVAL,
                    "cpumask '%.80s' is not valid: write a hexadecimal mask such as 0x3, or a list "
                    "such as [0,1] or [2-5], of CPUs below %d",
                    text, CPU_SETSIZE);
    if (CPU_COUNT(cpus) == 0)
        return fail(error, -EINVAL, "cpumask '%.80s' names no CPU", text);
    return 0;
}

const char *cpumask_format(const cpu_set_t *cpus, char text[CPUMASK_TEXT_BYTES])
{
    char *next = stpcpy(text, "0x");

    for (int first_cpu = CPU_SETSIZE - 4; first_cpu >= 0; first_cpu -= 4) {
        unsigned digit = 0;

        for (int bit = 0; bit < 4; bit++)
            digit |= CPU_ISSET(first_cpu + bit, cpus) ? BIT(bit) : 0;
        if (digit || next > text + 2 || first_cpu == 0)
            *next++ = digits[digit];
    }
    *next = '\0';
    return text;
}
