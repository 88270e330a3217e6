/* Trace sessions: attaches the recorder to the markers that the tool wants, and leaves when the tool does.
 *
 * No program inherits the buffers through an exec. It opens them again through the tool's /proc/PID/fd, which the
 * kernel allows only if it has the tool's ids and capabilities. So a wrapper that drops those passes nothing on.
 * A process that gives up its user without an exec leaves the trace (user_changes.c).
 *
 * Our open file has a lock, from which the tool can tell that some process still has it open or mapped.
 * The mapping keeps that lock, so a session needs no descriptor, which the program could close or reuse.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#undef _FILE_OFFSET_BITS
#if __SIZEOF_LONG__ == 4 /* elsewhere it would only bring in fcntl64, which musl lacks */
#define _FILE_OFFSET_BITS 64 /* the locks need it */
#endif
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../recorder/recorder.h"
#include "registry.h"
#include "trace.h"

enum { RECORDERS_BYTE = 1 };

/* One trace that this process has joined. */
struct session {
    struct trace_session *recorder;
    uid_t user;  /* the effective one, as the process joined */
    pid_t ender; /* the process in which a thread has begun to end the session, if any */
    char patterns[sizeof ((struct trace_shared *)0)->patterns + 2];
};

/* Changed under the registry's lock, so that a forked child finds them whole. */
static struct session *sessions[TRACE_MAX_SESSIONS];

/* The process whose memory this is, once it has joined a trace. A child of vfork has another id. */
static pid_t own_pid;

static const char *const faults[] = {
    [TRACE_NOT_BUFFERS] = "the request does not come with sealed trace buffers",
    [TRACE_OTHER_VERSION] =
        "its runtime has another version of the trace buffers; use the markpatch that built that runtime",
    [TRACE_NO_ROOM] = "it has too little free memory to map the trace buffers; give a smaller --buffer-size",
};

/* The probe that is attached to each traced marker. */
static void record(void *recorder, const char *name, const char *format, va_list args)
{
    if (!trace_is_over(((struct trace_session *)recorder)->shared))
        markpatch_trace_record(recorder, name, format, args, NULL);
}

/* Attaches the recorder to a marker that matches the trace's patterns. */
static void attach_if_wanted(const char *name, const char *format, struct markpatch_marker *unused, void *context)
{
    struct session *session = context;
    int result;

    (void)unused;
    if (!markpatch_matches_any(session->patterns, name))
        return;
    markpatch_trace_forget(session->recorder);
    markpatch_trace_marker_plan(session->recorder, name, format); /* so that the tool knows of it before any hit */
    result = mark_attach(name, NULL, record, session->recorder);
    if (result < 0 && result != -EEXIST) {
        const char *why = strerror(-result);

        markpatch_trace_publish(session->recorder->shared, ENTRY_FAILURE, name, why, strlen(why) + 1);
    }
}

static int *errno_address(void)
{
    return &errno;
}

static trace_errno_function *const errno_function = errno_address;

/* The C library's own, whose time is two longs whatever _TIME_BITS says. */
extern trace_clock_function read_clock __asm__("clock_gettime");

/* Returns whether the trace buffers are sealed and as long as their header says. A shorter file, or one that could
 * shrink, would end the program with SIGBUS. */
static bool is_whole(int descriptor)
{
    struct { char magic[4]; uint32_t version, ring_count, ring_size; } header;
    int seals = fcntl(descriptor, F_GET_SEALS);
    struct stat status;

    return seals >= 0 && seals & F_SEAL_SHRINK && fstat(descriptor, &status) == 0 &&
           pread(descriptor, &header, sizeof header, 0) == sizeof header &&
           (uint64_t)status.st_size >= TRACE_RINGS_AT + header.ring_count * ((uint64_t)header.ring_size + TRACE_SPILL);
}

/* Maps the trace buffers, and fills in the session. */
static enum trace_fault prepare(struct session *session, int descriptor)
{
    struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = RECORDERS_BYTE, .l_len = 1};
    struct trace_host host = {read_clock, getauxval(AT_HWCAP2), 0, 0, getauxval(AT_RANDOM), {0, 0}};
    enum trace_fault fault = TRACE_NOT_BUFFERS;

    if (!is_whole(descriptor) || (fault = markpatch_trace_open(descriptor, -1, &host, &session->recorder)))
        return fault;
    session->user = geteuid();
    __atomic_store_n(&own_pid, getpid(), __ATOMIC_RELAXED);
    session->recorder->errno_function = &errno_function;
    memcpy(session->patterns, session->recorder->shared->patterns, sizeof session->recorder->shared->patterns);
    fcntl(descriptor, F_OFD_SETLK, &lock);
    return TRACE_NO_FAULT;
}

static void discard(struct session *session)
{
    if (session->recorder)
        markpatch_trace_close(session->recorder);
    markpatch_release(session);
}

/* Joins the trace whose buffers a descriptor leads to, or else fails the reply. */
static bool begin(int descriptor, struct control_reply *reply)
{
    struct session *session = markpatch_allocate(sizeof *session);
    const char *fault = "it has no memory for a trace";
    unsigned slot = 0;

    if (!session) {
        markpatch_control_fail(reply, "%s", fault);
        return false;
    }
    markpatch_lock();
    while (slot < TRACE_MAX_SESSIONS && sessions[slot])
        slot++;
    if (slot == TRACE_MAX_SESSIONS) {
        fault = "it has as many traces as it can take; end one of them";
    } else if (!(fault = faults[prepare(session, descriptor)])) {
        if (!trace_is_over(session->recorder->shared) && markpatch_watch(attach_if_wanted, session) < 0)
            fault = "it has no memory for a trace";
        else
            sessions[slot] = session;
    }
    markpatch_unlock();
    if (!fault)
        return true;
    markpatch_control_fail(reply, "%s", fault);
    discard(session);
    return false;
}

static int records_for(mark_probe *probe, void *data, void *recorder)
{
    return probe == record && data == recorder;
}

/* Leaves a trace. A child that is forked part of the way through does it all again. */
static void end(unsigned slot)
{
    struct session *session = sessions[slot];
    bool unused;

    markpatch_unwatch(attach_if_wanted, session);
    unused = markpatch_detach_matching(records_for, session->recorder) >= 0;
    markpatch_lock();
    sessions[slot] = NULL;
    if (unused) /* otherwise a hit may still be under way */
        discard(session);
    markpatch_unlock();
}

/* Ends each session that meets a condition, unless another thread is ending it. */
static void end_those(bool (*should_end)(struct session *))
{
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct session *session;
        bool is_ending;

        markpatch_lock();
        session = sessions[slot];
        is_ending = session && session->ender != own_pid && should_end(session);
        if (is_ending)
            session->ender = own_pid;
        markpatch_unlock();
        if (is_ending)
            end(slot);
    }
}

static bool is_over(struct session *session)
{
    return trace_is_over(session->recorder->shared);
}

void markpatch_trace_check(void)
{
    end_those(is_over);
}

/* Returns whether the process can no longer become the user that it joined as. If so, it tells the tool. */
static bool has_lost_user(struct session *session)
{
    uid_t real, effective, saved, user = session->user;

    if (getresuid(&real, &effective, &saved) == 0 && (real == user || effective == user || saved == user))
        return false;
    trace_notice(session->recorder->shared, NOTICE_USER_LEFT);
    return true;
}

void markpatch_trace_user_changed(void)
{
    pid_t pid = __atomic_load_n(&own_pid, __ATOMIC_RELAXED);

    if (pid && pid == getpid())
        end_those(has_lost_user);
}

void markpatch_trace_forked(void)
{
    if (own_pid)
        own_pid = getpid();
}

/* Is called when the tool's connection ends. The program may have closed that itself, so this is only a reason to look.
 */
static void disconnected(void *unused)
{
    (void)unused;
    markpatch_trace_check();
}

void markpatch_trace_command(struct control_request *request, struct control_reply *reply)
{
    markpatch_trace_check();
    if (begin(request->descriptor, reply))
        reply->disconnected = disconnected;
}

/* Returns whether a path, or without one a descriptor, leads to the trace buffers with this inode. */
static bool is_file(const char *path, int descriptor, unsigned long long inode)
{
    struct stat status;

    return (path ? stat(path, &status) : fstat(descriptor, &status)) == 0 && status.st_ino == inode &&
           S_ISREG(status.st_mode) && status.st_nlink == 0;
}

/* Opens the buffers through the tool's own descriptor, for any program but the command itself. */
static int reopen(int tool, int tools_descriptor, unsigned long long inode)
{
    char path[64];

    snprintf(path, sizeof path, "/proc/%d/fd/%d", tool, tools_descriptor);
    return is_file(path, -1, inode) ? open(path, O_RDWR | O_CLOEXEC) : -1;
}

static void note_marker(const char *name, const char *format, struct markpatch_marker *marker, void *has_markers)
{
    (void)name, (void)format, (void)marker;
    *(bool *)has_markers = true;
}

/* Says that the program is not traced, unless it has no marker that could be. */
static void report_denial(void)
{
    bool has_markers = false;

    markpatch_watch(note_marker, &has_markers);
    markpatch_unwatch(note_marker, &has_markers);
    if (has_markers)
        dprintf(STDERR_FILENO, "markpatch: cannot trace %s: it has other privileges than markpatch, and could read the "
                "events of others; run markpatch as its user\n", program_invocation_name);
}

/* Since glibc 2.38 the header renames sscanf to a function that neither musl nor an older glibc has. */
extern int scan_text(const char *text, const char *format, ...) __asm__("sscanf");

void markpatch_trace_startup(void)
{
    const char *list = getenv("MARKPATCH_TRACE");
    int descriptor, tool, tools_descriptor, length;
    unsigned long long inode;

    for (; list && scan_text(list, "%9d:%9d:%9d:%llu%n", &descriptor, &tool, &tools_descriptor, &inode, &length) == 4;
         list += length) {
        struct control_reply reply = {0};

        errno = 0;
        if (!is_file(NULL, descriptor, inode) && (descriptor = reopen(tool, tools_descriptor, inode)) < 0) {
            if (errno == EACCES)
                report_denial();
            continue;
        }
        if (!begin(descriptor, &reply))
            dprintf(STDERR_FILENO, "markpatch: cannot trace %s: %s\n", program_invocation_name, reply.text);
        close(descriptor);
    }
}
