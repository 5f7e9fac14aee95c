#include "target/methods/labels.h"

static bool refuse(struct error *error)
{
    error_format(error, -EINVAL,
                 "'labels' must be an object of strings, such as {\"tenant\": \"acme\"}");
    return false;
}

bool parse_labels(json_t *given, struct labels *labels, struct error *error)
{
    struct labels merged = *labels;
    const char *key;
    json_t *value;

    if (given && !json_is_object(given))
        return refuse(error);
    /* The old values go first, so that only the outcome has to fit. */
    json_object_foreach (given, key, value)
        if (!json_is_string(value) && !json_is_null(value))
            return refuse(error);
        else if (labels_set(&merged, key, NULL, error) < 0)
            return false;
    json_object_foreach (given, key, value)
        if (labels_set(&merged, key, json_string_value(value), error) < 0)
            return false;
    *labels = merged;
    return true;
}

json_t *labels_to_json(const struct labels *labels)
{
    json_t *object = json_object();
    struct label label;

    for (size_t at = 0; labels_next(labels, &at, &label);)
        json_object_set_new(object, label.key, json_string(label.value));
    return object;
}
