/* The data in a marked binary, which the tool and the runtime read (docs/formats.md).
 *
 * These layouts are stored in users' binaries. A change needs a new MARKPATCH_FORMAT, and new "markpatch1" names so
 * that objects of both versions can be linked together.
 *
 * The headers in this directory use these terms:
 *   module     an executable or a shared library
 *   flag       a condition that MARK_IF tests, and that is switched like a marker
 *   site       one copy of a marker's or a flag's switch in the code
 *   call path  the code that runs when a site is on: it evaluates the arguments and calls the probes
 *   hook       the function through which the runtime or a trace receives a marker's hits
 *   listener   the runtime's function that a module calls when it is loaded or unloaded
 *   the tool   the markpatch command or Python package, which works on a module from outside
 */
#ifndef MARKPATCH_ABI_H
#define MARKPATCH_ABI_H

#define MARKPATCH_FORMAT 1

/* The owner and the types of markpatch's ELF notes. */
#define MARKPATCH_NOTE_OWNER "markpatch"
#define MARKPATCH_NOTE_MODULE 1  /* holds a struct markpatch_module */
#define MARKPATCH_NOTE_RUNTIME 2 /* holds a struct markpatch_runtime */

/* The values of markpatch_record.kind. */
#define MARKPATCH_USE 1  /* describes one MARK in the source */
#define MARKPATCH_NOP 2  /* a site that does nothing when off, and branches to target when on */
#define MARKPATCH_SKIP 3 /* a site that branches to detail when off, over a branch to target; a nop when on */
#define MARKPATCH_SLOT 4 /* a site that jumps through the markpatch_slots at detail */
/* Describes the USDT semaphore at code. The byte at target is set while markpatch has raised it by one. */
#define MARKPATCH_SEMAPHORE 5

/* The bits of markpatch_record.flags. */
#define MARKPATCH_HAS_INLINE 1
#define MARKPATCH_HAS_USDT 2
/* The tool made this site by patching the USDT probe at detail. The site's marker has no relocations, so its idle is
 * null, and its call is the probe's distance from the marker. */
#define MARKPATCH_WAS_USDT 4
#define MARKPATCH_NO_PRINT 8 /* the marker was built with MARK_FREESTANDING, so it has no built-in probe */
/* The marker's built-in probe checks descriptor 2 and escapes its text. Earlier releases' probes do neither. */
#define MARKPATCH_CAREFUL_PRINT 16
/* The record belongs to a flag, and its marker is the start of a struct markpatch_flag. Its kind is stored as
 * MARKPATCH_USE, so that releases which know no flags never switch it. Its real kind is
 * MARKPATCH_USE + flags / MARKPATCH_KIND_UNIT. */
#define MARKPATCH_OF_FLAG 32
#define MARKPATCH_KIND_UNIT 64

/* The values of markpatch_marker.wish, which says whether the tool wants the marker on. */
#define MARKPATCH_WISH_AS_SITES 0 /* as the sites are now; the runtime picks OFF or ON before it switches them */
#define MARKPATCH_WISH_OFF 1
#define MARKPATCH_WISH_ON 2

/* The values of the int that markpatch_module.phase points to. */
#define MARKPATCH_MAPPED 0 /* the module's constructor has not run, and it may not be relocated yet */
#define MARKPATCH_RUNNING 1
#define MARKPATCH_FINISHED 2

/* The distance from the field itself to its target. A table of such offsets needs no relocation at load time. */
typedef int markpatch_offset;

struct markpatch_marker;
typedef void markpatch_call(const char *, ...);
typedef void markpatch_hook(struct markpatch_marker *, const char *, __builtin_va_list);
typedef void markpatch_listener(int *);

/* The contents of a module's note, which locate its marker table. Each module has one. */
struct markpatch_module {
    unsigned format;
    markpatch_offset records, records_end;
    markpatch_offset phase;
};

/* The contents of the runtime's note, through which a module finds the runtime without linking it. */
struct markpatch_runtime {
    unsigned format;
    markpatch_offset listener; /* leads to a markpatch_listener *, which is null until the runtime can be called */
    unsigned is_signed;        /* that pointer is in a markpatch_signed_listener; release 0.1 lacks this field */
};

/* A signature follows the listener, so that modules can search for it after a tool such as patchelf has moved the
 * note. */
#define MARKPATCH_SIGNATURE_LOW 0x6c706b6du
#define MARKPATCH_SIGNATURE_HIGH 0x9e3779b9u
struct markpatch_signed_listener {
    markpatch_listener *listener;
    unsigned signature[2];
};

/* How far from its module's lowest address a note can have been linked, wherever it is now. Linkers put notes at the
 * start of a module, and patchelf can add at most 4 MiB before them. */
#define MARKPATCH_NOTE_REACH (8u << 20)

/* The header of the read-and-execute segment that the tool adds to a linked file (docs/segments.md). A position is
 * an offset from this header, and 0 means none. */
#define MARKPATCH_ADDED_MAGIC "markpatch added"
#define MARKPATCH_ADDED_FORMAT 1
struct markpatch_added {
    char magic[16];
    unsigned format;
    unsigned last_note;           /* the position of a word with the previous such position, then one ELF note */
    unsigned ranges, range_count; /* pairs of positions: the start and end of added code */
};

/* One entry of a module's marker table. It describes a site, a use or a semaphore, depending on its kind. */
struct markpatch_record {
    unsigned char kind;
    unsigned char flags;
    unsigned char width; /* the size of the instruction that is switched, which tells instruction sets apart */
    unsigned char reserved;
    unsigned line;
    markpatch_offset marker;
    markpatch_offset code;   /* the site; for a use, a place on its call path */
    markpatch_offset target; /* the call path; for a use, the format as spelled in C */
    markpatch_offset detail; /* see the kinds; for a use, the file name as spelled in C */
};

/* A marker's writable state. A module has one for each name and layout. */
struct markpatch_marker {
    markpatch_call *call; /* the probe that the tool or a loader chose; equal to idle if there is none */
    /* Points to the empty function. Code compares call with this field, because clang for some targets resolves the
     * function's name to each file's own copy of the weak definition. */
    markpatch_call *idle;
    markpatch_hook *hook; /* the runtime's hook, or a trace's hook, which then calls the runtime's */
    void *hook_data;      /* the runtime's data for this marker, which starts with the runtime's hook */
    markpatch_offset name;
    unsigned char wish;       /* set by the tool: a MARKPATCH_WISH_* value */
    unsigned char run_inline; /* set by the tool: run the inline probe, not the built-in one */
    unsigned char traces;     /* set by the tool: a bit for each trace that records the marker */
    unsigned char attached;   /* set by the runtime while it wants the hits; release 0.1 never sets it */
};

/* A flag's writable state. A module has one for each name. Whether the flag is on is stored in its sites alone. */
#define MARKPATCH_FLAG_FORMAT 1
struct markpatch_flag {
    struct markpatch_marker marker; /* only its name has a meaning; the runtime of an earlier release writes the rest */
    unsigned format;
    unsigned wish; /* a MARKPATCH_WISH_* value: what was last asked for in this process, for later libraries to follow */
};

/* The pointers of one site in the slot layout. Only jump_over is ever written. */
struct markpatch_slots {
    void *jump_over;
    void *jump_call;
    void *jump_inline;
    void *jump_off; /* what jump_over holds when the site is off */
};

/* Converts a markpatch_offset field to a pointer of the given type. */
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
