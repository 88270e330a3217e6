/* Writes a program's strings, which may hold any bytes, so that they stay text: for a terminal, or for JSON. */
#include "text.h"
#include "utf8.h"

#define IN_EACH_BYTE(byte) (0x0101010101010101u * (byte))

/* Returns whether eight bytes are all printable ASCII, and with `is_json` also neither a quote nor a backslash.
 *
 * Each term sets the top bit of a byte that fails. A carry out of a byte can only follow one that has failed. */
static inline bool are_plain(uint64_t bytes, bool is_json)
{
    uint64_t failed = bytes | (bytes + IN_EACH_BYTE(1)) | (bytes - IN_EACH_BYTE(' '));

    if (is_json)
        failed |= ((bytes ^ IN_EACH_BYTE('"')) - IN_EACH_BYTE(1)) | ((bytes ^ IN_EACH_BYTE('\\')) - IN_EACH_BYTE(1));
    return !(failed & IN_EACH_BYTE(0x80));
}

/* Appends the start of a text, up to the first byte that may need an escape. Returns how many bytes that took. */
LINE_INLINE size_t put_plain_start(struct line *line, const char *text, size_t size, bool is_json)
{
    size_t plain = 0;

    while (plain < size && size >= sizeof(uint64_t)) {
        size_t at = plain < size - sizeof(uint64_t) ? plain : size - sizeof(uint64_t); /* The last eight may overlap. */
        uint64_t bytes;

        memcpy(&bytes, text + at, sizeof bytes);
        if (!are_plain(bytes, is_json))
            break;
        plain = at + sizeof bytes;
    }
    while (plain < size && text[plain] >= ' ' && text[plain] <= '~' &&
           !(is_json && (text[plain] == '"' || text[plain] == '\\')))
        plain++;
    put(line, text, plain);
    return plain;
}

/* Appends a backslash, a letter, and a number as `digits` hexadecimal digits. */
static void put_escape(struct line *line, char letter, uint32_t value, unsigned digits)
{
    put_byte(line, '\\');
    put_byte(line, letter);
    while (digits--)
        put_byte(line, "0123456789abcdef"[value >> 4 * digits & 15]);
}

void put_as_utf8(struct line *line, const char *text, size_t size)
{
    for (size_t at = 0; (at += put_plain_start(line, text + at, size - at, false)) < size;) {
        struct character next = first_character(text + at, size - at);

        if (next.is_valid)
            put(line, text + at, next.size);
        else
            put_escape(line, 'x', next.point, 2);
        at += next.size;
    }
}

/* Returns whether a character is printable. If its page is not known, that is noted, and the answer is no. */
static bool is_printable(struct printable *printable, uint32_t point)
{
    const char *page = printable->pages[point / CHARACTERS_IN_PAGE];

    if (!page)
        printable->missing_page = (int32_t)(point / CHARACTERS_IN_PAGE);
    return page && page[point % CHARACTERS_IN_PAGE];
}

void put_printable(struct line *line, struct printable *printable, const char *text, size_t size)
{
    for (size_t at = 0; (at += put_plain_start(line, text + at, size - at, false)) < size;) {
        struct character next = first_character(text + at, size - at);

        if (next.is_valid && is_printable(printable, next.point))
            put(line, text + at, next.size);
        else if (next.point == '\t' || next.point == '\n' || next.point == '\r')
            put_escape(line, next.point == '\t' ? 't' : next.point == '\n' ? 'n' : 'r', 0, 0);
        else if (next.point < 0x100)
            put_escape(line, 'x', next.point, 2);
        else if (next.point < 0x10000)
            put_escape(line, 'u', next.point, 4);
        else
            put_escape(line, 'U', next.point, 8);
        at += next.size;
    }
}

void put_as_json(struct line *line, const char *text, size_t size)
{
    static const char letters[] = {
        ['\b'] = 'b', ['\t'] = 't', ['\n'] = 'n', ['\f'] = 'f', ['\r'] = 'r', ['"'] = '"', ['\\'] = '\\',
    };

    for (size_t at = 0; (at += put_plain_start(line, text + at, size - at, true)) < size;) {
        struct character next = first_character(text + at, size - at);

        if (!next.is_valid) {
            put_byte(line, '\\'); /* The backslash of \xNN needs an escape itself. */
            put_escape(line, 'x', next.point, 2);
        } else if (next.point < sizeof letters && letters[next.point]) {
            put_escape(line, letters[next.point], 0, 0);
        } else if (next.point < 0x10000) {
            put_escape(line, 'u', next.point, 4);
        } else { /* a pair of UTF-16 surrogates */
            put_escape(line, 'u', 0xd800 + (next.point - 0x10000) / 0x400, 4);
            put_escape(line, 'u', 0xdc00 + next.point % 0x400, 4);
        }
        at += next.size;
    }
}
