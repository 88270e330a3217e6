/* What the decoder and the raw scan of Thumb-2 code share. */
#ifndef MARKPATCH_INDEX_THUMB_H
#define MARKPATCH_INDEX_THUMB_H

#include "../internal.h"

enum { SHORT_REACH = 2052 }; /* of a 16-bit branch */
enum { LONGEST_IT_BLOCK = 4 };

static inline bool is_wide(unsigned half) { return half >= 0xe800; }

static inline bool is_it(unsigned half) { return half >> 8 == 0xbf && half & 15; }

/* Note everything in a block that could be a b.w, a bl or a blx. */
void scan_wide_branches(struct index *index, struct code block);

/* Give the start of everything in a block that could be a branch of any width to a target. */
void give_thumb_branches(struct index *index, struct code block, uint64_t target);

extern const struct raw_scan thumb_raw_scan;

#endif
