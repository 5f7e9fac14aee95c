#include "base/base64.h"

#include <string.h>

#define NO_DIGIT 0xff

static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

void base64_encode(const void *data, size_t bytes, char *text)
{
    const uint8_t *from = data;

    for (size_t at = 0; at < bytes; at += 3) {
        size_t count = MIN(bytes - at, 3);
        uint32_t group = 0;

        for (size_t i = 0; i < count; i++)
            group |= from[at + i] << (16 - 8 * i);
        for (size_t i = 0; i < 4; i++)
            *text++ = i <= count ? digits[group >> (18 - 6 * i) & 63] : '=';
    }
}

ssize_t base64_decode(const char *text, void *data, size_t room)
{
    size_t length = strlen(text), padding = 0;
    uint8_t values[256], *to = data;
    uint32_t bits = 0;

    while (padding < MIN(length, 2) && text[length - 1 - padding] == '=')
        padding++;
    if (length % 4 || length / 4 * 3 - padding > room)
        return -EINVAL;
    memset(values, NO_DIGIT, sizeof(values));
    for (int value = 0; value < 64; value++)
        values[(uint8_t)digits[value]] = value;
    for (size_t i = 0; i < length - padding; i++) {
        uint8_t value = values[(uint8_t)text[i]];

        if (value == NO_DIGIT)
            return -EINVAL;
        bits = bits << 6 | value;
        if (i % 4)
            *to++ = bits >> (6 - 2 * (i % 4));
    }
    return to - (uint8_t *)data;
}
