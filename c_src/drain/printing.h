/* The job of writing events out: as text (lines.c), as JSON (json.c) or as a tree (tree_lines.c).
 *
 * markpatch/tracing/output/lines.py is the other side, and markpatch/layouts/drain.py is generated from this too.
 */
#ifndef MARKPATCH_PRINTING_H
#define MARKPATCH_PRINTING_H

#include "drain.h"
#include "line.h"

enum { CHARACTERS_IN_PAGE = 256, CHARACTER_PAGES = 0x110000 / CHARACTERS_IN_PAGE };

/* Which characters are printable. Python has Unicode's tables, and fills in each page when it is first needed. */
struct printable {
    int32_t missing_page;               /* NONE, or a page that was needed and is null */
    const char *pages[CHARACTER_PAGES]; /* a byte for each character, which is set if it is printable */
};

/* A JSON line is laid out as a struct event_type of its own, whose parts have these in place of printf's letters. */
enum {
    JSON_HEAD = 1, /* the time, and then the members `pid` and `tid` */
    JSON_ARGUMENT, /* the part's value */
    JSON_FIELD,    /* the same, but as its label if it has one, and with a mark if it is a string that was cut */
    JSON_TEXT,     /* the event's text, without its quotes */
    JSON_CUT,      /* the member `cut`, if a string was cut among the first `value` values */
    JSON_STACK,    /* the frames, with commas between them */
};

/* A piece that the previous line had, and that the next will most likely have too. */
struct repeated {
    uint64_t key;  /* what it shows */
    uint64_t size; /* 0 at first */
    char text[48];
};

enum { PRINTED, PRINTING_IS_FULL, PRINTING_NEEDS_PAGE };

/* It can go on once `out` has been emptied, or the missing page of `printable` has been filled in. */
struct printing {
    struct repeated time, thread;   /* the time without its last eight digits, and the ids */
    const struct event_type *const *types;
    const void *const *layouts;     /* by entry: for JSON the layout of its line, and for a tree the name of its span */
    const char *const *error_names; /* by errno; ERROR_NAMES of them */
    const struct table *frames;     /* the text of each frame (frames.h), or null if stacks are not shown */
    const char *next, *end;         /* the events or the rows that are left; each starts with its size */
    char *out;
    uint32_t capacity, written; /* bytes of `out`, which only ever has whole lines */
    struct printable printable;
    char text[LONGEST]; /* that of the current event, before it gets its escapes */
};

/* Has `put_lines` write each event or row that is left. Returns why it has stopped. */
static inline int print_each(struct printing *job, void (*put_lines)(struct line *, struct printing *, const void *))
{
    job->printable.missing_page = NONE;
    for (; job->next < job->end; job->next += *(const uint32_t *)(const void *)job->next) {
        struct line line = {job->out + job->written, job->out + job->capacity};

        put_lines(&line, job, job->next);
        if (job->printable.missing_page != NONE)
            return PRINTING_NEEDS_PAGE;
        if (!space_in(&line))
            return PRINTING_IS_FULL;
        job->written = (uint32_t)(line.at - job->out);
    }
    return PRINTED;
}

/* Appends a piece that `put_piece` writes for a key. It is called only if the key differs from the previous one. */
LINE_INLINE void put_repeated(struct line *line, struct repeated *piece, uint64_t key,
                              void (*put_piece)(struct line *, uint64_t))
{
    char *at;

    if (key != piece->key || !piece->size) {
        struct line anew = {piece->text, piece->text + sizeof piece->text};

        put_piece(&anew, key);
        piece->key = key;
        piece->size = (uint64_t)(anew.at - piece->text);
    }
    if (space_in(line) < sizeof piece->text) {
        put(line, piece->text, (size_t)piece->size);
        return;
    }
    at = line->at;
    line->at += piece->size;
    memcpy(at, piece->text, sizeof piece->text); /* A fixed size is quicker. What follows overwrites the rest. */
}

/* Returns a thread's ids as one key: the pid that the user sees in the upper half, and the tid in the lower. */
static inline uint64_t shown_ids(uint32_t pid, uint32_t tid)
{
    return (uint64_t)(pid % (1u << PID_BITS)) << 32 | tid;
}

/* Appends PID/TID, between two spaces. */
static inline void put_thread_ids(struct line *line, uint64_t ids)
{
    put_byte(line, ' ');
    put_unsigned(line, ids >> 32);
    put_byte(line, '/');
    put_unsigned(line, (uint32_t)ids);
    put_byte(line, ' ');
}

/* Appends a line for each frame of an event's stack, after `indent` spaces. This is in lines.c. */
void put_stack_lines(struct line *line, const struct printing *job, const struct event *event, long indent);

#endif
