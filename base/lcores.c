#include "base/lcores.h"

#include <stdio.h>
#include <string.h>

#include "base/cpumask.h"

static cpu_set_t mapped;
static int cpu_of[CPU_SETSIZE];

/* Reads "3", "3-5" or "(3,5-7)", and moves `text` past it. */
static bool parse_set(const char **text, cpu_set_t *set)
{
    const char *start = *text + strspn(*text, " ");
    bool is_group = *start == '(';
    size_t length = strcspn(start += is_group, is_group ? ")" : ",@");
    struct error ignored;
    char list[512];

    if ((is_group && !start[length]) || length > sizeof(list) - 3)
        return false;
    *text = start + length + is_group;
    *text += strspn(*text, " ");
    snprintf(list, sizeof(list), "[%.*s]", (int)length, start);
    return cpumask_parse(list, set, &ignored) == 0;
}

static int choose_cpu(const cpu_set_t *offered, const cpu_set_t *taken)
{
    int first = -1;

    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, offered) && !CPU_ISSET(cpu, taken))
            return cpu;
        else if (CPU_ISSET(cpu, offered) && first < 0)
            first = cpu;
    return first;
}

static bool parse_entry(const char **text, cpu_set_t *taken)
{
    cpu_set_t lcores, offered;

    if (!parse_set(text, &lcores))
        return false;

    bool has_cpus = **text == '@';
    *text += has_cpus;
    if (has_cpus && !parse_set(text, &offered))
        return false;
    for (int lcore = 0; lcore < CPU_SETSIZE; lcore++) {
        if (!CPU_ISSET(lcore, &lcores))
            continue;
        if (CPU_ISSET(lcore, &mapped))
            return false;
        CPU_SET(lcore, &mapped);
        cpu_of[lcore] = has_cpus ? choose_cpu(&offered, taken) : lcore;
        CPU_SET(cpu_of[lcore], taken);
    }
    return true;
}

int lcores_map(const char *text, cpu_set_t *cpus, struct error *error)
{
    CPU_ZERO(cpus);
    CPU_ZERO(&mapped);
    for (const char *next = text; parse_entry(&next, cpus); next++) {
        if (!*next)
            return 0;
        if (*next != ',')
            break;
    }
    return fail(error, -EINVAL,
                "--lcores '%.80s' is not valid: name each lcore once, as in 0-1, 0@2,1@3 or "
                "(0-1)@(4-7), with numbers below %d",
                text, CPU_SETSIZE);
}

struct reactor *reactor_of_lcore(uint64_t lcore)
{
    bool has_map = CPU_COUNT(&mapped) > 0;

    if (lcore >= CPU_SETSIZE || (has_map && !CPU_ISSET(lcore, &mapped)))
        return NULL;
    for (unsigned i = 0; i < reactor_count; i++)
        if (reactors[i]->cpu == (has_map ? cpu_of[lcore] : (int)lcore))
            return reactors[i];
    return NULL;
}

int lcore_of_cpu(int cpu)
{
    for (int lcore = 0; lcore < CPU_SETSIZE; lcore++)
        if (CPU_ISSET(lcore, &mapped) && cpu_of[lcore] == cpu)
            return lcore;
    return cpu;
}
