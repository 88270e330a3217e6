/* Reads the text that capstone gives for an instruction. */
#include "internal.h"

bool starts_with(const char *text, const char *prefix) { return !strncmp(text, prefix, strlen(prefix)); }

bool is_among(const char *word, const char *choices)
{
    while (*choices) {
        const char *letter = word;
        while (*letter && *letter == *choices && *choices != ' ')
            letter++, choices++;
        if (*choices == '*' || (!*letter && (*choices == ' ' || !*choices)))
            return true;
        while (*choices && *choices++ != ' ')
            continue;
    }
    return false;
}

bool last_number(const char *operands, uint64_t *number)
{
    static const char digits[] = "0123456789abcdef";
    const char *text = strrchr(operands, '#');
    if (!text)
        return false;
    bool is_negative = *++text == '-';
    text += is_negative;
    unsigned base = starts_with(text, "0x") ? 16 : 10;
    text += base == 16 ? 2 : 0;
    uint64_t value = 0;
    const char *first = text;
    for (const char *digit; (digit = memchr(digits, *text, base)); text++)
        value = value * base + (uint64_t)(digit - digits);
    *number = is_negative ? -value : value;
    return text != first;
}
