/* Keeps a trace from using up a program's RLIMIT_AS and RLIMIT_DATA.
 *
 * The kernel counts our mappings against both. So each is raised by what we take, as far as the process may raise it,
 * and is put back when the last trace leaves.
 */
#include <markpatch/notes.h>

#include "tracing_agent.h"

enum { SHARE_FOR_RINGS = 8 }; /* Rings take at most an eighth of the address space, as in the recorder's mapping.c. */

static struct raised_limit *record_of(int resource)
{
    struct restrictions *restrictions = &agent()->restrictions;

    return resource == LIMIT_DATA ? &restrictions->data : &restrictions->address_space;
}

static uint64_t least(uint64_t left, uint64_t right)
{
    return left < right ? left : right;
}

/* Adds to a limit, and saturates at infinity. */
static uint64_t plus(uint64_t limit, uint64_t extra)
{
    return limit + least(extra, UINT64_MAX - limit);
}

static bool is_same(const struct resource_limit *left, const struct resource_limit *right)
{
    return left->soft == right->soft && left->hard == right->hard;
}

/* Sets a limit to the wanted one plus `extra`, and records both. Only a privileged process can raise its hard limit, so
 * the second try keeps to the present one. */
static bool set_raised(int resource, const struct resource_limit *wanted, uint64_t extra, uint64_t present_hard,
                       struct resource_limit *old)
{
    struct resource_limit given = {plus(wanted->soft, extra), plus(wanted->hard, extra)};

    if (SYSTEM_CALL(PRLIMIT, 0, resource, &given, old) != 0) {
        given = (struct resource_limit){least(given.soft, present_hard), least(given.hard, present_hard)};
        if (wanted->hard > present_hard || SYSTEM_CALL(PRLIMIT, 0, resource, &given, old) != 0)
            return false;
    }
    record_of(resource)->wanted.soft = wanted->soft;
    record_of(resource)->wanted.hard = wanted->hard;
    record_of(resource)->given.soft = given.soft;
    record_of(resource)->given.hard = given.hard;
    return true;
}

/* Returns the value that the program means. One that it has read back and sets again has been raised already. */
static uint64_t as_meant(const struct raised_limit *raised, uint64_t value)
{
    if (value && value == raised->given.hard)
        return raised->wanted.hard;
    return value && value == raised->given.soft ? raised->wanted.soft : value;
}

MARKPATCH_UNCHECKED bool markpatch_set_limit(int resource, const struct resource_limit *asked,
                                             struct resource_limit *old)
{
    struct resource_limit present, wanted;
    uint64_t for_rings;

    if (resource != LIMIT_ADDRESS_SPACE && resource != LIMIT_DATA)
        return false;
    if (!system_can_read_all((uintptr_t)asked, sizeof *asked) || asked->soft == UINT64_MAX ||
        asked->soft > asked->hard || SYSTEM_CALL(PRLIMIT, 0, resource, 0, &present) != 0)
        return false;
    wanted.hard = as_meant(record_of(resource), asked->hard);
    wanted.soft = least(as_meant(record_of(resource), asked->soft), wanted.hard);
    for_rings = resource == LIMIT_ADDRESS_SPACE ? wanted.soft / SHARE_FOR_RINGS : 0;
    if (!set_raised(resource, &wanted, markpatch_own_size() + for_rings, present.hard, old))
        return false;
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++) {
        struct trace_session *session = session_in(slot);

        if (!session)
            continue;
        if (resource == LIMIT_ADDRESS_SPACE)
            __atomic_store_n(&session->budget, (size_t)least(session->budget, for_rings), __ATOMIC_RELAXED);
        trace_notice(session->shared, NOTICE_LIMIT_RAISED);
    }
    return true;
}

/* Raises one of the present limits by `extra`, counted from the value that the program wanted. */
static void widen(int resource, uint64_t extra)
{
    const struct raised_limit *raised = record_of(resource);
    struct resource_limit present, wanted;

    if (SYSTEM_CALL(PRLIMIT, 0, resource, 0, &present) != 0 || present.soft == UINT64_MAX)
        return;
    wanted.soft = is_same(&present, &raised->given) ? raised->wanted.soft : present.soft;
    wanted.hard = is_same(&present, &raised->given) ? raised->wanted.hard : present.hard;
    if (resource == LIMIT_ADDRESS_SPACE) /* The rings get a share of the raised limit, so a little more is added. */
        extra += plus(wanted.soft, extra) / SHARE_FOR_RINGS * 5 / 4;
    set_raised(resource, &wanted, extra, present.hard, NULL);
}

void markpatch_widen_limits(void)
{
    uint64_t private_size = markpatch_own_size() + sizeof(struct trace_session);

    widen(LIMIT_ADDRESS_SPACE, private_size + TRACE_RINGS_AT);
    widen(LIMIT_DATA, private_size);
}

/* Puts one limit back, unless somebody else has changed it since it was raised. */
static void restore(int resource)
{
    struct raised_limit *raised = record_of(resource);
    struct resource_limit present;

    if (raised->given.hard && SYSTEM_CALL(PRLIMIT, 0, resource, 0, &present) == 0 && is_same(&present, &raised->given))
        SYSTEM_CALL(PRLIMIT, 0, resource, &raised->wanted, 0);
    raised->given.soft = raised->given.hard = raised->wanted.soft = raised->wanted.hard = 0;
}

void markpatch_restore_limits(void)
{
    for (unsigned slot = 0; slot < TRACE_MAX_SESSIONS; slot++)
        if (session_in(slot))
            return;
    restore(LIMIT_ADDRESS_SPACE);
    restore(LIMIT_DATA);
}
