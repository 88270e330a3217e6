/* Writes the built-in probe's lines to standard error without harming the program. Internal.
 *
 * The program did not ask for these writes, which creates three dangers. Descriptor 2 may be one of its data files
 * by now, a signal that a write raises would kill it, and a full pipe may block forever.
 *
 * print.h and the probe dispatcher both use this. Each first defines MARK__SYSTEM(number, a, b, c, d, e), which
 * makes a system call and gives its result or -errno.
 */
#ifndef MARKPATCH_STDERR_H
#define MARKPATCH_STDERR_H

#include "notes.h"

#pragma GCC system_header /* the conversions in here are not the user's */

/* What a module remembers about standard error. It starts as all zeros. */
struct markpatch_stderr {
    unsigned mark__first;   /* the identity of the file that standard error was at first */
    unsigned mark__latest;  /* the identity of the last other file that was accepted as standard error */
    unsigned mark__dropped; /* how many lines were not written since the last one that was */
};

/* This bit in the count of dropped lines means that the output ends in the middle of a line. */
#define MARK__IS_CUT 0x80000000u

/* The file that an open descriptor refers to. */
struct markpatch_file_status {
    unsigned mark__identity; /* a hash of the device and the inode, which is above MARK__NO_FILE */
    unsigned mark__type;     /* the S_IFMT bits of the mode */
};

/* These numbers are the same on every supported machine. */
enum { MARK__NO_FILE = 1, MARK__PIPE = 0010000, MARK__SOCKET = 0140000, MARK__REGULAR = 0100000 };
enum { MARK__EINTR = 4, MARK__EAGAIN = 11, MARK__EFBIG = 27, MARK__EPIPE = 32 };
enum { MARK__SIGPIPE = 1 << 12, MARK__SIGTTOU = 1 << 21, MARK__SIGXFSZ = 1 << 24 }; /* as bits of a signal set */
enum { MARK__F_GETFD = 1, MARK__F_GETFL = 3, MARK__F_GETPIPE_SZ = 1032, MARK__FIONREAD = 0x541b };
enum { MARK__POLLOUT = 4, MARK__PIPE_BUF = 4096, MARK__AT_EMPTY_PATH = 0x1000 };

enum { MARK__DESCRIPTORS_SEARCHED = 64, MARK__PATIENCE_IN_MILLISECONDS = 1000 };

/* Adds `more` to the count of dropped lines. If `more` has the bit MARK__IS_CUT, that bit is set rather than added. */
MARKPATCH_INLINE void markpatch_count_drops(struct markpatch_stderr *mark__state, unsigned mark__more)
{
    unsigned mark__old, mark__new;

    do {
        mark__old = __atomic_load_n(&mark__state->mark__dropped, __ATOMIC_RELAXED);
        mark__new = (mark__old + (mark__more & ~MARK__IS_CUT)) | (mark__more & MARK__IS_CUT);
    } while (!MARK__COMPARE_AND_SWAP(&mark__state->mark__dropped, mark__old, mark__new));
}

/* Fills in the status of a descriptor's file, and returns whether the descriptor is open. */
MARKPATCH_INLINE int markpatch_stat(int mark__descriptor, struct markpatch_file_status *mark__status)
{
    unsigned mark__words[36] __attribute__((__aligned__(8))) = {0}; /* the kernel's struct stat */
    unsigned mark__at, mark__hash = 0;

    if (MARK__SYSTEM(MARK__FSTATAT, mark__descriptor, "", mark__words, MARK__AT_EMPTY_PATH, 0))
        return 0;
    for (mark__at = 0; mark__at < 4; mark__at++) /* the device and the inode come first */
        mark__hash = (unsigned)((mark__hash ^ mark__words[mark__at]) * 0x9e3779b1ull);
    mark__status->mark__identity = mark__hash > MARK__NO_FILE ? mark__hash : MARK__NO_FILE + 1;
    mark__status->mark__type = mark__words[MARK__STAT_MODE / 4] & 0170000;
    return 1;
}

/* Records which file standard error is. The earlier this runs, the less likely it is to record a data file. */
MARKPATCH_INLINE void markpatch_remember_stderr(struct markpatch_stderr *mark__state)
{
    struct markpatch_file_status mark__status = {MARK__NO_FILE, 0};

    markpatch_stat(2, &mark__status);
    __atomic_store_n(&mark__state->mark__first, mark__status.mark__identity, __ATOMIC_RELAXED);
}

/* Returns whether another of the first `count` descriptors has the same file and open flags as descriptor 2. */
MARKPATCH_INLINE int markpatch_has_duplicate(unsigned mark__identity, int mark__count)
{
    long mark__flags = MARK__SYSTEM(MARK__FCNTL, 2, MARK__F_GETFL, 0, 0, 0);
    struct markpatch_file_status mark__other;
    int mark__at;

    for (mark__at = 0; mark__at < mark__count; mark__at++) {
        if (mark__at != 2 && MARK__SYSTEM(MARK__FCNTL, mark__at, MARK__F_GETFL, 0, 0, 0) == mark__flags &&
            markpatch_stat(mark__at, &mark__other) && mark__other.mark__identity == mark__identity)
            return 1;
    }
    return 0;
}

/* Returns whether descriptor 2's file is under /var/log, or has a word such as "log" or "err" in its name. */
MARKPATCH_INLINE int markpatch_is_named_as_log(void)
{
    static const char mark__words[][8] = {"log", "logs", "logfile", "err", "error", "errors", "stderr"};
    char mark__path[384] = {0};
    long mark__end = MARK__SYSTEM(MARK__READLINKAT, 2, "/proc/self/fd/2", mark__path, sizeof mark__path - 1, 0);
    long mark__at;
    unsigned mark__word;

    if (mark__end <= 0 || mark__end == sizeof mark__path - 1)
        return 0;
    if (!__builtin_memcmp(mark__path, "/var/log/", 9))
        return 1;
    for (mark__at = mark__end - 1; mark__at >= 0; mark__at--) {
        char mark__letter = mark__path[mark__at];

        if ((mark__letter | 0x20) >= 'a' && (mark__letter | 0x20) <= 'z') {
            mark__path[mark__at] |= 0x20;
            continue;
        }
        /* A word starts after this byte, and already ends in a zero. */
        for (mark__word = 0; mark__word < sizeof mark__words / sizeof *mark__words; mark__word++) {
            if (mark__end - mark__at <= 8 &&
                !__builtin_memcmp(mark__path + mark__at + 1, mark__words[mark__word], mark__end - mark__at))
                return 1;
        }
        if (mark__letter == '/')
            break;
        mark__path[mark__end = mark__at] = 0;
    }
    return 0;
}

/* Returns whether descriptor 2 was opened as a log of text is: to write only or to append, and with no O_DSYNC. A
 * database also names a file "log", but reads it back or has each write reach the disk. */
MARKPATCH_INLINE int markpatch_is_opened_as_log(void)
{
    enum { mark__write_only = 1, mark__append = 02000, mark__data_sync = 010000 };
    long mark__flags = MARK__SYSTEM(MARK__FCNTL, 2, MARK__F_GETFL, 0, 0, 0);

    return mark__flags & (mark__write_only | mark__append) && !(mark__flags & mark__data_sync);
}

/* Returns the file type of descriptor 2 if that is standard error, and otherwise 0.
 *
 * Linux does not record whether a descriptor came from dup2 or from open. So a file other than the first counts only
 * if there is evidence that the program chose it: a duplicate is still open, or it is opened and named like a log.
 */
MARKPATCH_INLINE unsigned markpatch_stderr_type(struct markpatch_stderr *mark__state)
{
    struct markpatch_file_status mark__now;

    /* A real standard error is never close-on-exec, because dup2 clears that flag. */
    if (MARK__SYSTEM(MARK__FCNTL, 2, MARK__F_GETFD, 0, 0, 0) || !markpatch_stat(2, &mark__now))
        return 0;
    /* A socket that is standard input too is a client's connection, as under inetd. */
    if (mark__now.mark__type == MARK__SOCKET && markpatch_has_duplicate(mark__now.mark__identity, 1))
        return 0;
    if (!__atomic_load_n(&mark__state->mark__first, __ATOMIC_RELAXED))
        __atomic_store_n(&mark__state->mark__first, mark__now.mark__identity, __ATOMIC_RELAXED);
    if (mark__now.mark__identity == __atomic_load_n(&mark__state->mark__first, __ATOMIC_RELAXED) ||
        mark__now.mark__identity == __atomic_load_n(&mark__state->mark__latest, __ATOMIC_RELAXED))
        return mark__now.mark__type;
    if (!markpatch_has_duplicate(mark__now.mark__identity, MARK__DESCRIPTORS_SEARCHED) &&
        !(mark__now.mark__type == MARK__REGULAR && markpatch_is_opened_as_log() && markpatch_is_named_as_log()))
        return 0;
    __atomic_store_n(&mark__state->mark__latest, mark__now.mark__identity, __ATOMIC_RELAXED);
    return mark__now.mark__type;
}

/* Returns whether the pipe is at most half full. The other half is left for the program's own output, and for other
 * threads that found space at the same moment. */
MARKPATCH_INLINE int markpatch_pipe_has_room(void)
{
    int mark__unread = 0;

    MARK__SYSTEM(MARK__IOCTL, 2, MARK__FIONREAD, &mark__unread, 0, 0);
    return !mark__unread || mark__unread <= MARK__SYSTEM(MARK__FCNTL, 2, MARK__F_GETPIPE_SZ, 0, 0, 0) / 2;
}

/* Waits up to `patience` milliseconds until a write would neither block nor fail. Returns whether that happened. */
MARKPATCH_INLINE int markpatch_await_room(unsigned mark__type, int mark__patience)
{
    for (;; mark__patience--) {
        struct { int mark__descriptor; short mark__wanted, mark__found; } mark__poll = {2, MARK__POLLOUT, 0};
        long mark__time[2] = {0, 0};

        MARK__SYSTEM(MARK__PPOLL, &mark__poll, 1, mark__time, 0, 0);
        if (mark__poll.mark__found & ~MARK__POLLOUT) /* the reader has gone */
            return 0;
        if (mark__poll.mark__found && (mark__type != MARK__PIPE || markpatch_pipe_has_room()))
            return 1;
        if (!mark__patience)
            return 0;
        mark__time[1] = 1000000;
        MARK__SYSTEM(MARK__PPOLL, 0, 0, mark__time, 0, 0);
    }
}

/* Makes one write with the signals that it may raise blocked, and then consumes any signal that it did raise. If the
 * program already had that signal pending, the two have merged, so the signal stays. */
MARKPATCH_INLINE long markpatch_write_quietly(const char *mark__text, __SIZE_TYPE__ mark__size)
{
    enum { mark__block = 0, mark__set = 2 };
    unsigned long long mark__signals = MARK__SIGPIPE | MARK__SIGXFSZ | MARK__SIGTTOU, mark__mask = 0, mark__pending = 0;
    long mark__count = MARK__SYSTEM(MARK__SIGPROCMASK, mark__block, &mark__signals, &mark__mask, 8, 0);
    long mark__no_time[2] = {0, 0};

    if (mark__count)
        return mark__count;
    if (mark__mask & (MARK__SIGPIPE | MARK__SIGXFSZ))
        MARK__SYSTEM(MARK__SIGPENDING, &mark__pending, 8, 0, 0, 0);
    mark__count = MARK__SYSTEM(MARK__WRITE, 2, mark__text, mark__size, 0, 0);
    mark__signals = mark__count == -MARK__EPIPE ? MARK__SIGPIPE : mark__count == -MARK__EFBIG ? MARK__SIGXFSZ : 0;
    if (mark__signals & ~mark__pending)
        MARK__SYSTEM(MARK__SIGTIMEDWAIT, &mark__signals, 0, mark__no_time, 8, 0);
    MARK__SYSTEM(MARK__SIGPROCMASK, mark__set, &mark__mask, 0, 8, 0);
    return mark__count;
}

/* Writes all of a text, or counts its line as dropped and returns 0. After a drop, writes do not wait again until
 * the reader has caught up. `has_begun` means that the text continues a line. */
MARKPATCH_INLINE int markpatch_write_all(struct markpatch_stderr *mark__state, unsigned mark__type,
                                         const char *mark__text, __SIZE_TYPE__ mark__size, int mark__has_begun)
{
    int mark__may_wait = !__atomic_load_n(&mark__state->mark__dropped, __ATOMIC_RELAXED);
    int mark__can_block = mark__type != MARK__REGULAR, mark__failures = 0;

    while (mark__size && mark__failures < 100) {
        long mark__count;

        if (mark__can_block && !markpatch_await_room(mark__type, mark__may_wait * MARK__PATIENCE_IN_MILLISECONDS))
            break;
        mark__count = markpatch_write_quietly(
            mark__text, mark__can_block && mark__size > MARK__PIPE_BUF ? (__SIZE_TYPE__)MARK__PIPE_BUF : mark__size);
        if (mark__count == -MARK__EINTR || mark__count == -MARK__EAGAIN) {
            mark__failures++;
            continue;
        }
        if (mark__count <= 0)
            break;
        mark__text += mark__count;
        mark__size -= mark__count;
        mark__has_begun = 1;
    }
    if (mark__size)
        markpatch_count_drops(mark__state, mark__has_begun ? MARK__IS_CUT + 1 : 1);
    return !mark__size;
}

typedef int markpatch_writer(struct markpatch_stderr *, unsigned, const char *, __SIZE_TYPE__, int);

/* Prints how many lines were dropped, if any. Call it before each line. Returns 0 if that line must be dropped too.
 * `write` is the caller's one copy of markpatch_write_all. */
MARKPATCH_INLINE int markpatch_report_drops(struct markpatch_stderr *mark__state, unsigned mark__type,
                                            markpatch_writer *mark__write)
{
    static const char mark__head[] = "\nmarkpatch: lines dropped: ";
    unsigned mark__dropped = __atomic_load_n(&mark__state->mark__dropped, __ATOMIC_RELAXED), mark__rest;
    char mark__text[sizeof mark__head + 12], *mark__end = mark__text + sizeof mark__text, *mark__start = mark__end;

    if (!mark__dropped)
        return 1;
    if (mark__type != MARK__REGULAR && !markpatch_await_room(mark__type, 0)) {
        markpatch_count_drops(mark__state, 1);
        return 0;
    }
    if (!MARK__COMPARE_AND_SWAP(&mark__state->mark__dropped, mark__dropped, 0)) /* a later line reports them */
        return 1;
    *--mark__start = '\n';
    for (mark__rest = mark__dropped & ~MARK__IS_CUT; mark__rest; mark__rest /= 10)
        *--mark__start = '0' + mark__rest % 10;
    mark__start -= sizeof mark__head - 1;
    __builtin_memcpy(mark__start, mark__head, sizeof mark__head - 1);
    mark__start += !(mark__dropped & MARK__IS_CUT);
    if (mark__write(mark__state, mark__type, mark__start, mark__end - mark__start, mark__dropped >= MARK__IS_CUT))
        return 1;
    markpatch_count_drops(mark__state, mark__dropped);
    return 0;
}

#endif
