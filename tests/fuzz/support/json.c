#include "tests/fuzz/support/json.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

static unsigned state;
/* Calls of earlier inputs, so that one input's bdev can meet another's controller. */
static json_t *calls[256];

static unsigned below(size_t limit)
{
    return rand_r(&state) % limit;
}

/* Appends the arrays and objects in `value`, and remembers a few of the calls among them. */
static void collect(json_t *value, json_t *containers)
{
    const char *key;
    json_t *member;
    size_t index;

    if (json_array_size(value) || json_object_size(value))
        json_array_append(containers, value);
    if (json_object_get(value, "method") && below(4) == 0) {
        json_t **slot = &calls[below(ARRAY_SIZE(calls))];

        json_decref(*slot);
        *slot = json_deep_copy(value);
    }
    json_array_foreach (value, index, member)
        collect(member, containers);
    json_object_foreach (value, key, member)
        collect(member, containers);
}

static json_t *vary(json_t *old)
{
    char text[300];

    if (below(16) == 0)
        return json_loads((const char *[]){"null", "[]", "{}", "\"\"", "0.5", "-1"}[below(6)],
                          JSON_DECODE_ANY, NULL);
    if (json_is_boolean(old))
        return json_boolean(json_is_false(old));
    if (json_is_integer(old))
        return json_integer(below(2) ? below(10) : BIT(below(64)) - below(2));
    if (!json_is_string(old))
        return json_deep_copy(old);

    size_t length = strnlen(json_string_value(old), sizeof(text));
    memcpy(text, json_string_value(old), length);
    return json_stringn(text, LLVMFuzzerMutate((uint8_t *)text, length, sizeof(text)));
}

static void change(json_t *container)
{
    if (json_is_array(container)) {
        size_t index = below(json_array_size(container) + 1);

        if (below(4) == 0)
            json_array_remove(container, index);
        else
            json_array_insert_new(container, index,
                                  json_deep_copy(calls[below(ARRAY_SIZE(calls))]));
        return;
    }

    void *member = json_object_iter(container);
    for (unsigned skip = below(json_object_size(container)); skip; skip--)
        member = json_object_iter_next(container, member);
    if (below(8) == 0)
        json_object_del(container, json_object_iter_key(member));
    else
        json_object_iter_set_new(container, member, vary(json_object_iter_value(member)));
}

size_t mutate_json(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    json_t *root = seed % 2 ? json_loadb((char *)data, size, 0, NULL) : NULL;
    json_t *containers = json_array();
    char *text = must_alloc(max_size);
    size_t length = 0;

    state = seed;
    collect(root, containers);
    if (json_array_size(containers)) {
        change(json_array_get(containers, below(json_array_size(containers))));
        length = json_dumpb(root, text, max_size, JSON_COMPACT);
    }
    if (length && length <= max_size)
        memcpy(data, text, size = length);
    else
        size = LLVMFuzzerMutate(data, size, max_size);
    free(text);
    json_decref(containers);
    json_decref(root);
    return size;
}
