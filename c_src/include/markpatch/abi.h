/* What a marked binary holds, as read by the tool and the runtime (docs/formats.md).
 *
 * These layouts are stored in users' binaries. A change needs a new MARKPATCH_FORMAT,
 * and new "markpatch1" names so that objects of both versions can be linked together.
 *
 * A markpatch_offset is the distance from the field itself to what it names, so a
 * table needs no relocation at load time.
 */
#ifndef MARKPATCH_ABI_H
#define MARKPATCH_ABI_H

#define MARKPATCH_FORMAT 1

#define MARKPATCH_NOTE_OWNER "markpatch"
#define MARKPATCH_NOTE_MODULE 1  /* struct markpatch_module */
#define MARKPATCH_NOTE_RUNTIME 2 /* struct markpatch_runtime */

/* markpatch_record.kind */
#define MARKPATCH_USE 1  /* one MARK in the source */
#define MARKPATCH_NOP 2  /* off: does nothing. On: branches to target */
#define MARKPATCH_SKIP 3 /* off: branches to detail, over a branch to target. On: a nop */
#define MARKPATCH_SLOT 4 /* jumps through the markpatch_slots at detail */
/* Not a site: the USDT semaphore at code, raised by one while the byte at target is set. */
#define MARKPATCH_SEMAPHORE 5

/* markpatch_record.flags */
#define MARKPATCH_HAS_INLINE 1
#define MARKPATCH_HAS_USDT 2
/* The tool made this site of the USDT probe at detail. Its marker has no relocations: idle is
 * null, and call is the probe's distance from the marker. */
#define MARKPATCH_WAS_USDT 4
#define MARKPATCH_NO_PRINT 8 /* it was built with MARK_FREESTANDING, so it has no built-in probe */
/* Its built-in probe checks descriptor 2 and escapes its text. Earlier releases' probes write whatever is there. */
#define MARKPATCH_CAREFUL_PRINT 16

/* markpatch_marker.wish: whether the tool wants the marker on. */
#define MARKPATCH_WISH_AS_SITES 0 /* on if its sites are; the runtime settles this first */
#define MARKPATCH_WISH_OFF 1
#define MARKPATCH_WISH_ON 2

/* The word at markpatch_module.phase */
#define MARKPATCH_MAPPED 0 /* perhaps not yet relocated */
#define MARKPATCH_RUNNING 1
#define MARKPATCH_FINISHED 2

typedef int markpatch_offset;

struct markpatch_marker;
typedef void markpatch_call(const char *, ...);
typedef void markpatch_hook(struct markpatch_marker *, const char *, __builtin_va_list);
typedef void markpatch_listener(int *);

/* One for each executable or library. */
struct markpatch_module {
    unsigned format;
    markpatch_offset records, records_end;
    markpatch_offset phase;
};

/* Lets a module that does not link the runtime find it. */
struct markpatch_runtime {
    unsigned format;
    markpatch_offset listener; /* a markpatch_listener *, null until the runtime starts */
    unsigned is_signed;        /* the listener starts a markpatch_signed_listener; release 0.1's note lacks this */
};

/* The signature finds the listener again after a tool such as patchelf has moved the note. */
#define MARKPATCH_SIGNATURE_LOW 0x6c706b6du
#define MARKPATCH_SIGNATURE_HIGH 0x9e3779b9u
struct markpatch_signed_listener {
    markpatch_listener *listener;
    unsigned signature[2];
};

/* Linkers put notes at the start of a module, and patchelf can add at most 4 MiB before that. So a
 * note was linked within this many bytes of its module's lowest address, wherever it is now. */
#define MARKPATCH_NOTE_REACH (8u << 20)

/* Starts the read-and-execute segment that the tool adds to a linked file (docs/segments.md).
 * Positions count from this header, and 0 is none. */
#define MARKPATCH_ADDED_MAGIC "markpatch added"
#define MARKPATCH_ADDED_FORMAT 1
struct markpatch_added {
    char magic[16];
    unsigned format;
    unsigned last_note;           /* a word with the previous such position, then one ELF note */
    unsigned ranges, range_count; /* pairs of positions: the start and end of added code */
};

struct markpatch_record {
    unsigned char kind;
    unsigned char flags;
    unsigned char width; /* of the instruction that switches; it tells modes apart */
    unsigned char reserved;
    unsigned line;
    markpatch_offset marker;
    markpatch_offset code;   /* the site; for a use, a place on its call path */
    markpatch_offset target; /* the call path; for a use, the format as spelled in C */
    markpatch_offset detail; /* see the kinds; for a use, the file name as spelled in C */
};

/* One for each name and layout in a module. Writable. */
struct markpatch_marker {
    markpatch_call *call; /* the tool's or a loader's probe; equal to idle if none */
    /* The empty function. Code compares with this, not with the function's name, which
     * clang for some targets resolves to each file's own copy of a weak definition. */
    markpatch_call *idle;
    markpatch_hook *hook; /* the runtime's, or a trace's, which then calls the runtime's */
    void *hook_data;      /* the runtime's; it starts with the runtime's hook */
    markpatch_offset name;
    unsigned char wish;       /* the tool's */
    unsigned char run_inline; /* the tool's: it wants the inline probe, not the built-in one */
    unsigned char traces;     /* the tool's: a bit for each trace that records it */
    unsigned char attached;   /* the runtime's: it wants the hits. The first release's does not say */
};

/* One for each site in the slot layout. Only jump_over is ever written. */
struct markpatch_slots {
    void *jump_over;
    void *jump_call;
    void *jump_inline;
    void *jump_off; /* what jump_over holds when the site is off */
};

#define MARKPATCH_FOLLOW(type, field) \
    MARKPATCH_CAST(type, MARKPATCH_CAST(__UINTPTR_TYPE__, &(field)) + MARKPATCH_WIDEN(field))

#ifdef __cplusplus
#define MARKPATCH_NULL nullptr
#define MARKPATCH_CAST(type, value) reinterpret_cast<type>(value)
#define MARKPATCH_WIDEN(value) static_cast<__UINTPTR_TYPE__>(value)
#else
#define MARKPATCH_NULL ((void *)0)
#define MARKPATCH_CAST(type, value) ((type)(value))
#define MARKPATCH_WIDEN(value) ((__UINTPTR_TYPE__)(value))
#endif

#endif
