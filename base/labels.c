#include "base/labels.h"

#include <stdio.h>
#include <string.h>

#define ALPHANUMERIC "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

/* None of the characters means anything to a shell, a selector or a metric's label. */
static int check_key(const char *key, struct error *error)
{
    size_t length = strspn(key, ALPHANUMERIC "._/-");

    if (key[length] || length >= LABEL_KEY_BYTES || !strspn(key, ALPHANUMERIC))
        return fail(error, -EINVAL,
                    "'%.140s' cannot be a label's key: that has 1 to %d of the characters A-Z a-z "
                    "0-9 . _ / - and starts with a letter or a digit",
                    key, LABEL_KEY_BYTES - 1);
    return 0;
}

static int check_value(const char *key, const char *value, struct error *error)
{
    size_t length = strspn(value, ALPHANUMERIC "._:/@+-");

    if (value[length] || !length || length >= LABEL_VALUE_BYTES)
        return fail(error, -EINVAL,
                    "'%.140s' cannot be the value of label '%s': that has 1 to %d of the "
                    "characters A-Z a-z 0-9 . _ : / @ + -",
                    value, key, LABEL_VALUE_BYTES - 1);
    return 0;
}

/* Returns false if there is no equals sign, or a side is too long. */
static bool split(const char *text, size_t length, struct label *label)
{
    const char *equals = memchr(text, '=', length);
    size_t key_length = equals ? (size_t)(equals - text) : LABEL_KEY_BYTES;

    *label = (struct label){0};
    if (key_length >= LABEL_KEY_BYTES || length - key_length > LABEL_VALUE_BYTES)
        return false;
    memcpy(label->key, text, key_length);
    memcpy(label->value, equals + 1, length - key_length - 1);
    return true;
}

int label_parse(const char *text, struct label *label, struct error *error)
{
    if (!split(text, strlen(text), label))
        return fail(error, -EINVAL,
                    "'%.140s' is not a label: write KEY=VALUE, of at most %d and %d characters",
                    text, LABEL_KEY_BYTES - 1, LABEL_VALUE_BYTES - 1);
    return check_key(label->key, error) ?: check_value(label->key, label->value, error);
}

bool labels_next(const struct labels *labels, size_t *at, struct label *label)
{
    const char *start = labels->text + *at;
    size_t length = strcspn(start, ",");

    *at += length + (start[length] == ',');
    return split(start, length, label);
}

bool labels_find(const struct labels *labels, const char *key, struct label *found)
{
    for (size_t at = 0; labels_next(labels, &at, found);)
        if (strcmp(found->key, key) == 0)
            return true;
    return false;
}

struct builder {
    struct labels labels;
    size_t used, given; /* bytes, also those that did not fit */
};

static bool is_own(const char *key)
{
    return strncmp(key, LABEL_OWN_PREFIX, strlen(LABEL_OWN_PREFIX)) == 0;
}

static void append(struct builder *builder, const char *key, const char *value)
{
    size_t at = MIN(builder->used, LABELS_BYTES - 1);

    builder->used += snprintf(builder->labels.text + at, LABELS_BYTES - at, "%s%s=%s",
                              at ? "," : "", key, value);
    if (!is_own(key))
        builder->given += strlen(key) + strlen(value) + strlen("=,");
}

int labels_set(struct labels *labels, const char *key, const char *value, struct error *error)
{
    struct builder builder = {0};
    struct label other;

    if (check_key(key, error) < 0 || (value && check_value(key, value, error) < 0))
        return -EINVAL;
    for (size_t at = 0; labels_next(labels, &at, &other) && strcmp(other.key, key) < 0;)
        append(&builder, other.key, other.value);
    if (value)
        append(&builder, key, value);
    for (size_t at = 0; labels_next(labels, &at, &other);)
        if (strcmp(other.key, key) > 0)
            append(&builder, other.key, other.value);
    if (builder.given > LABELS_GIVEN_BYTES || builder.used >= LABELS_BYTES)
        return fail(error, -EINVAL,
                    "there is no room for label '%s': an object's labels have at most %d bytes, "
                    "with 2 more counted for each; remove or shorten some",
                    key, LABELS_GIVEN_BYTES);
    *labels = builder.labels;
    return 0;
}

bool labels_include(const struct labels *labels, const struct labels *some)
{
    struct label wanted, found;

    for (size_t at = 0; labels_next(some, &at, &wanted);)
        if (!labels_find(labels, wanted.key, &found) || strcmp(found.value, wanted.value) != 0)
            return false;
    return true;
}

struct labels labels_inherited(const struct labels *labels)
{
    struct builder builder = {0};
    struct label label;

    for (size_t at = 0; labels_next(labels, &at, &label);)
        if (!is_own(label.key))
            append(&builder, label.key, label.value);
    return builder.labels;
}

bool labels_are_valid(const struct labels *labels)
{
    struct label previous = {0}, label;
    struct builder builder = {0};
    struct error ignored;

    if (labels->text[LABELS_BYTES - 1])
        return false;
    for (size_t at = 0; labels_next(labels, &at, &label); previous = label) {
        if (check_key(label.key, &ignored) < 0 ||
            check_value(label.key, label.value, &ignored) < 0 ||
            strcmp(previous.key, label.key) >= 0)
            return false;
        append(&builder, label.key, label.value);
    }
    return builder.given <= LABELS_GIVEN_BYTES &&
           memcmp(&builder.labels, labels, sizeof(*labels)) == 0;
}
