/*
 * Prints each RPC method's table of parameters, as one line of JSON.
 *
 * This is the daemon with another main(), linked with --wrap=rpc_parse_table. A handler parses
 * before it does anything else. So each is called in a child process, which ends as soon as the
 * handler shows its table.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "target/rpc/method.h"

static const char *const type_names[] = {
    [RPC_STRING] = "string", [RPC_BOOL] = "boolean",    [RPC_I32] = "integer",
    [RPC_U32] = "integer",   [RPC_U64] = "integer",     [RPC_JSON] = "any",
    [RPC_OFF] = "off",       [RPC_IGNORED] = "ignored",
};

static const struct rpc_method *method;

/* `params` is NULL for a method that has no effect. */
static void print(json_t *params)
{
    json_t *line = json_pack("{s:s, s:o?}", "name", method->name, "params", params);

    json_dumpf(line, stdout, 0);
    json_decref(line);
    putchar('\n');
    fflush(stdout);
}

typeof(rpc_parse_table) __wrap_rpc_parse_table; /* NOLINT: the linker chooses the name */

bool __wrap_rpc_parse_table(json_t *params, const struct rpc_param *table, /* NOLINT */
                            struct error *error)
{
    json_t *list = json_array();

    for (; table->name; table++)
        json_array_append_new(list,
                              json_pack("{s:s, s:s, s:b}", "name", table->name, "type",
                                        type_names[table->type], "required", table->required));
    print(list);
    _exit(EXIT_SUCCESS);
}

static bool print_table(void)
{
    pid_t child = fork();
    int status;

    if (child == 0) {
        method->handler(NULL, &(struct error){0});
        _exit(EXIT_FAILURE);
    }
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

int main(void)
{
    for (method = rpc_methods; method; method = method->next) {
        if (!method->handler) {
            print(NULL);
        } else if (!print_table()) {
            fprintf(stderr, "%s must call rpc_parse() before it does anything else\n",
                    method->name);
            return EXIT_FAILURE;
        }
    }
    return EXIT_SUCCESS;
}
