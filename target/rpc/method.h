/*
 * How an RPC method is written. A handler runs with the control lock. It returns a new reference to
 * its result, or NULL with `error` filled, having changed nothing.
 *
 * One that changes things is a task (base/control.h). It has a claim on the controller that its
 * `ctrlr` names, and gets one on each bdev and store that it looks up. If a claim is refused, it is
 * run again. What it has claimed is then saved, so it need not say what it has changed.
 *
 * A handler calls rpc_parse() before it does anything else. `make methods` makes its Python wrapper
 * and its entry in docs/methods.md from that table, and from the comment that stands right above
 * RPC_METHOD and opens with two stars. That comment says what the method does, and may have:
 *
 *   @param NAME, NAME (TYPE): TEXT
 *       TYPE and TEXT are optional. A string's TYPE may be "path" or "absolute path". Any JSON
 *       value's may be "list", "list of strings", "object", "object of strings", "string",
 *       "boolean" or "integer".
 *   @returns TYPE: TEXT
 *       TYPE is a Python annotation, whose classes are those of ringway.results. Without this line
 *       the result is true, which is None in Python.
 *   @python NAME, NAME as OTHER, NAME=DEFAULT, *, NAME=DEFAULT
 *       The wrapper's positional arguments, if they are not the required parameters in the table's
 *       order. The rest are keywords. "@python by hand" leaves the wrapper to ringway/client.py.
 *
 * Earlier in the file, a two-star comment of one line, "@section TITLE (PAGE.md)", says under which
 * heading the methods after it are listed, and may name the page that explains them.
 */
#pragma once

#include <jansson.h>

#include "base/error.h"

#define RPC_PARSE_ERROR (-32700)
#define RPC_INVALID_REQUEST (-32600)
#define RPC_METHOD_NOT_FOUND (-32601)
#define RPC_INVALID_PARAMS (-32602)

/* `params` is an object, or NULL when there were none. */
typedef json_t *rpc_handler(json_t *params, struct error *error);

enum rpc_effect {
    RPC_CHANGES,         /* refused while the state cannot be saved */
    RPC_CHANGES_STORAGE, /* only what is kept in a store, or is not kept at all */
    RPC_USES,            /* it changes no object, but waits for one, and so needs claims */
    RPC_LOOKS,           /* a query: it is no task, and waits for no device */
};

struct rpc_method {
    const char *name;
    rpc_handler *handler; /* NULL: a tuning call of SPDK's, which is accepted and has no effect */
    enum rpc_effect effect;
    struct rpc_method *next;
};

/* Sorted by name. */
extern struct rpc_method *rpc_methods;
void rpc_register(struct rpc_method *method);

/* Defines and registers a method. Its body follows, with `params` and `error` in scope. */
#define RPC_METHOD_THAT(its_effect, name)                                                          \
    static rpc_handler rpc_##name;                                                                 \
    __attribute__((constructor)) static void register_##name(void)                                 \
    {                                                                                              \
        static struct rpc_method method = {#name, rpc_##name};                                     \
        method.effect = its_effect;                                                                \
        rpc_register(&method);                                                                     \
    }                                                                                              \
    static json_t *rpc_##name(json_t *params, struct error *error)

/* As in SPDK, a method with "_get_" in its name is a query. */
#define RPC_METHOD(name)                                                                           \
    RPC_METHOD_THAT(__builtin_strstr(#name, "_get_") ? RPC_LOOKS : RPC_CHANGES, name)

/* Returns the method of this name, or NULL. Any thread may call it. */
const struct rpc_method *rpc_find(const char *name);
/* Runs a method's handler, with the control lock. */
json_t *rpc_call(const char *name, json_t *params, struct error *error);

/* These return the code and the text that a client is given. Any thread may call them. */
int rpc_error_code(const struct error *error);
const char *rpc_error_text(const struct error *error, char *text, size_t size);

/* The result of a method that has nothing to say but whether it worked. */
static inline json_t *rpc_true_unless(int rc)
{
    return rc < 0 ? NULL : json_true();
}

enum rpc_type {
    RPC_STRING,
    RPC_BOOL,
    RPC_I32,
    RPC_U32,
    RPC_U64,
    RPC_JSON,    /* any value, borrowed */
    RPC_OFF,     /* asks for something that Ringway does not do, unless it is false, 0 or "" */
    RPC_IGNORED, /* a hint that can safely have no effect */
};

struct rpc_param {
    const char *name;
    enum rpc_type type;
    void *value; /* left alone when the parameter is absent or null */
    bool required;
};

#define RPC_TYPE_OF(pointer)                                                                       \
    _Generic(pointer, const char **: RPC_STRING, bool *: RPC_BOOL, int32_t *: RPC_I32,             \
             uint32_t *: RPC_U32, uint64_t *: RPC_U64, json_t **: RPC_JSON)
#define REQUIRED(name, pointer) ((struct rpc_param){name, RPC_TYPE_OF(pointer), pointer, true})
#define OPTIONAL(name, pointer) ((struct rpc_param){name, RPC_TYPE_OF(pointer), pointer})
#define ONLY_OFF(name) ((struct rpc_param){name, RPC_OFF})
#define IGNORED(name) ((struct rpc_param){name, RPC_IGNORED})
/* Last in a table: any parameter that it does not name is ignored. */
#define OTHERS_IGNORED IGNORED("*")

/* Refuses, by name, any parameter that is unknown, missing or of the wrong type. */
bool rpc_parse_table(json_t *params, const struct rpc_param *table, struct error *error);
#define rpc_parse(params, error, ...)                                                              \
    rpc_parse_table(params, (const struct rpc_param[]){__VA_ARGS__ __VA_OPT__(, ){0}}, error)
