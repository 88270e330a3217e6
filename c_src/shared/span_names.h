/* Which names can form a span: two that differ only in a last word, as query_start and query_done do. */
#ifndef MARKPATCH_SPAN_NAMES_H
#define MARKPATCH_SPAN_NAMES_H

#include <stdbool.h>
#include <stdint.h>

/* A bit for each word that can begin a span. */
enum { WORD_BEGIN = 1, WORD_START = 2, WORD_ENTRY = 4 };

/* The last word of a name. It follows an underscore or a colon, and all that comes before it is the stem. */
struct span_word {
    char text[8];
    unsigned char begins; /* its own WORD_ bit, if it begins a span */
    unsigned char ends;   /* the WORD_ bits of the spans that it ends */
};

static const struct span_word span_words[] = {
    {"begin", WORD_BEGIN, 0},            {"start", WORD_START, 0}, {"entry", WORD_ENTRY, 0},
    {"end", 0, WORD_BEGIN | WORD_START}, {"done", 0, WORD_START},  {"return", 0, WORD_ENTRY},
};

enum { SPAN_WORD_COUNT = sizeof span_words / sizeof *span_words };

#endif
