/* Trace sessions: maps the tool's buffers, attaches the recorder, and leaves when the tool does.
 *
 * The tool locks the file's first byte for as long as it lives. Our open file locks the second,
 * until the last process that has it open or mapped lets go.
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
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "registry.h"
#include "trace_clock.h"

enum { TOOL_BYTE, RECORDERS_BYTE };

/* Changed under the registry's lock, so that a forked child finds them whole. */
static struct trace_session *sessions[TRACE_MAX_SESSIONS];
static unsigned last_serial;

static uint32_t pid_space(void)
{
    struct stat status;

    return stat("/proc/self/ns/pid", &status) == 0 ? (uint32_t)status.st_ino : 0;
}

static void take_identity(struct trace_session *session)
{
    session->serial = ++last_serial;
    session->pid = (uint32_t)getpid();
    session->pid_space = pid_space();
}

static struct trace_marker *marker_named(struct trace_session *session, const char *name)
{
    struct trace_marker *marker = session->markers;

    while (marker && strcmp(marker->name, name) != 0)
        marker = marker->next;
    if (!marker && (marker = markpatch_allocate(sizeof *marker + strlen(name) + 1))) {
        strcpy(marker->name, name);
        marker->session = session;
        marker->next = session->markers;
        session->markers = marker;
    }
    return marker;
}

/* Spares the first threads a page fault in every few dozen hits. A kernel before 5.14 declines. */
static void map_warm_pages(const struct trace_session *session)
{
    enum { POPULATE_READ = 22 };
    size_t size = session->mapped - TRACE_RINGS_AT;

    madvise((char *)session->shared + TRACE_RINGS_AT, size < TRACE_WARM ? size : TRACE_WARM, POPULATE_READ);
}

static void attach_if_wanted(const char *name, const char *format, struct markpatch_marker *unused, void *context)
{
    struct trace_session *session = context;
    struct trace_marker *marker;
    int result = -ENOMEM;

    (void)unused;
    if (!markpatch_matches_any(session->patterns, name))
        return;
    if (!session->markers)
        map_warm_pages(session);
    if ((marker = marker_named(session, name))) {
        /* The new module may lie where a closed one did, with other formats at the same addresses. */
        __atomic_store_n(&marker->uses, NULL, __ATOMIC_RELAXED);
        markpatch_trace_plan(marker, format);
        result = mark_attach(name, NULL, markpatch_trace_record, marker);
    }
    if (result < 0 && result != -EEXIST)
        markpatch_trace_publish(session->shared, ENTRY_FAILURE, name, strerror(-result));
}

/* The program may have closed the descriptor, or reused its number. */
static bool has_descriptor(const struct trace_session *session)
{
    struct stat status;

    return fstat(session->descriptor, &status) == 0 && status.st_ino == session->inode &&
           status.st_dev == session->device;
}

static bool tool_has_gone(const struct trace_session *session)
{
    const struct trace_shared *shared = session->shared;
    struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = TOOL_BYTE, .l_len = 1};

    if (__atomic_load_n(&shared->closed, __ATOMIC_RELAXED))
        return true;
    if (has_descriptor(session) && fcntl(session->descriptor, F_OFD_GETLK, &lock) == 0)
        return lock.l_type == F_UNLCK;
    return session->pid_space == shared->tool_pid_space && kill((pid_t)shared->tool, 0) != 0 && errno == ESRCH;
}

/* Maps as many rings as there is room for. Returns null, or what is wrong. */
static const char *map_buffers(struct trace_session *session)
{
    const size_t room = sizeof(void *) == 4 ? (size_t)1 << 29 : SIZE_MAX;
    struct { char magic[4]; uint32_t version, ring_count, ring_size; } header;
    struct stat status;
    int seals = fcntl(session->descriptor, F_GET_SEALS);

    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(session->descriptor, &status) != 0 ||
        pread(session->descriptor, &header, sizeof header, 0) != sizeof header ||
        memcmp(header.magic, TRACE_MAGIC, sizeof header.magic) != 0)
        return "the request does not come with sealed trace buffers";
    if (header.version != TRACE_VERSION)
        return "its runtime has another version of the trace buffers; use the markpatch that built that runtime";
    if (header.ring_size < 64 || header.ring_size > 1u << 30 || header.ring_size & (header.ring_size - 1) ||
        !header.ring_count || header.ring_count > TRACE_MAX_RINGS ||
        (uint64_t)status.st_size < TRACE_RINGS_AT + (uint64_t)header.ring_count * trace_stride(header.ring_size))
        return "the trace buffers are not of the size that they claim";
    session->inode = status.st_ino;
    session->device = status.st_dev;
    session->ring_size = header.ring_size;
    for (session->ring_count = header.ring_count; session->ring_count; session->ring_count /= 2) {
        void *start;

        if (session->ring_count > room / trace_stride(header.ring_size))
            continue;
        session->mapped = TRACE_RINGS_AT + session->ring_count * trace_stride(header.ring_size);
        start = mmap(NULL, session->mapped, PROT_READ | PROT_WRITE, MAP_SHARED, session->descriptor, 0);
        if (start != MAP_FAILED) {
            madvise(start, session->mapped, MADV_DONTDUMP); /* a core dump would fill in every page */
            session->shared = start;
            return NULL;
        }
    }
    return "it has no room to map the trace buffers; give a smaller --buffer-size";
}

static void discard(struct trace_session *session)
{
    for (struct trace_marker *marker = session->markers, *next; marker; marker = next) {
        next = marker->next;
        markpatch_release(marker);
    }
    if (session->pool)
        munmap(session->pool, TRACE_POOL_SIZE);
    if (session->shared)
        munmap(session->shared, session->mapped);
    markpatch_release(session);
}

static const char *prepare(struct trace_session *session)
{
    struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = RECORDERS_BYTE, .l_len = 1};
    const char *fault = map_buffers(session);
    void *pool;

    if (fault)
        return fault;
    pool = mmap(NULL, TRACE_POOL_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pool == MAP_FAILED)
        return "it has no memory for a trace";
    session->pool = pool;
    memcpy(session->patterns, session->shared->patterns, sizeof session->shared->patterns);
    fcntl(session->descriptor, F_OFD_SETLK, &lock);
    session->clock = markpatch_trace_calibrate();
    return NULL;
}

/* Returns the session, which then owns the descriptor; or null, and fails the reply. */
static struct trace_session *begin(int descriptor, struct control_reply *reply)
{
    struct trace_session *session = markpatch_allocate(sizeof *session);
    const char *fault = "it has no memory for a trace";

    if (!session) {
        markpatch_control_fail(reply, "%s", fault);
        return NULL;
    }
    session->descriptor = descriptor;
    markpatch_lock();
    while (session->slot < TRACE_MAX_SESSIONS && sessions[session->slot])
        session->slot++;
    if (session->slot == TRACE_MAX_SESSIONS) {
        fault = "it has as many traces as it can take; end one of them";
    } else if (!(fault = prepare(session))) {
        take_identity(session);
        if (!tool_has_gone(session) && markpatch_watch(attach_if_wanted, session) < 0)
            fault = "it has no memory for a trace";
        else
            sessions[session->slot] = session;
    }
    markpatch_unlock();
    if (!fault)
        return session;
    markpatch_control_fail(reply, "%s", fault);
    discard(session);
    return NULL;
}

static int records_for(mark_probe *probe, void *data, void *session)
{
    return probe == markpatch_trace_record && ((struct trace_marker *)data)->session == session;
}

/* A child that is forked part of the way through does it all again. */
static void end(struct trace_session *session)
{
    bool unused;

    markpatch_unwatch(attach_if_wanted, session);
    unused = markpatch_detach_matching(records_for, session) >= 0;
    markpatch_lock();
    sessions[session->slot] = NULL;
    if (has_descriptor(session))
        close(session->descriptor);
    if (unused) /* otherwise a hit may still be under way */
        discard(session);
    markpatch_unlock();
}

void markpatch_trace_check(void)
{
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++)
        if (sessions[slot] && tool_has_gone(sessions[slot]))
            end(sessions[slot]);
}

/* The program may have closed the connection itself, so this is only a reason to look. */
static void disconnected(void *unused)
{
    (void)unused;
    markpatch_trace_check();
}

void markpatch_trace_command(struct control_request *request, struct control_reply *reply)
{
    markpatch_trace_check();
    if (begin(request->descriptor, reply)) {
        request->descriptor = -1;
        reply->disconnected = disconnected;
    }
}

static bool is_file(const char *path, int descriptor, unsigned long long inode)
{
    struct stat status;

    return (path ? stat(path, &status) : fstat(descriptor, &status)) == 0 && status.st_ino == inode &&
           S_ISREG(status.st_mode) && status.st_nlink == 0;
}

/* For a program whose parent closed the inherited descriptor: the tool's own, under that number if it is free. */
static int reopen(int wanted, int tool, int tools_descriptor, unsigned long long inode)
{
    char path[64];
    int opened, moved;

    snprintf(path, sizeof path, "/proc/%d/fd/%d", tool, tools_descriptor);
    if (!is_file(path, -1, inode) || (opened = open(path, O_RDWR)) < 0)
        return -1;
    if ((moved = fcntl(opened, F_DUPFD, wanted)) < 0)
        return opened;
    close(opened);
    return moved;
}

void markpatch_trace_startup(void)
{
    const char *list = getenv("MARKPATCH_TRACE");
    int descriptor, tool, tools_descriptor, length;
    unsigned long long inode;

    for (; list && sscanf(list, "%9d:%9d:%9d:%llu%n", &descriptor, &tool, &tools_descriptor, &inode, &length) == 4;
         list += length) {
        struct control_reply reply = {0};

        if (!is_file(NULL, descriptor, inode) && (descriptor = reopen(descriptor, tool, tools_descriptor, inode)) < 0)
            continue;
        if (!begin(descriptor, &reply))
            dprintf(STDERR_FILENO, "markpatch: cannot trace %s: %s\n", program_invocation_name, reply.text);
    }
}

void markpatch_trace_forked(void)
{
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++)
        if (sessions[slot])
            take_identity(sessions[slot]);
}
