/* SITE(first, second): a site that passes two longs, of the kind that the build asks for. */
#if defined SITE_MARK
#include <markpatch.h>
#define SITE_NAME "step"
#define SITE(first, second) MARK(step, "%ld %ld", (long)(first), (long)(second))

#elif defined SITE_SDT
#include <sys/sdt.h>
#define SITE_NAME "bench:step"
#define SITE(first, second) DTRACE_PROBE2(bench, step, (long)(first), (long)(second))

#elif defined SITE_SDT_TEXT
#include <sys/sdt.h>
static char site_text[] = "SELECT abalance FROM accounts WHERE aid = 7";
#define SITE(first, second) DTRACE_PROBE2(bench, step, (char *)site_text, (long)(second))

#elif defined SITE_FUNCTION
__attribute__((noipa)) long step(long first, long second)
{
    static volatile long sum;

    return sum += first ^ second;
}
#define SITE(first, second) step(first, second)

#elif defined SITE_FIELDS
struct request {
    long id, size;
};

__attribute__((noipa)) long step(const struct request *request)
{
    static volatile long sum;

    return sum += request->id ^ request->size;
}

static struct request current; /* not on the stack, whose page a hit need not check */
#define SITE(first, second) (current = (struct request){first, second}, step(&current))

#elif defined SITE_LTTNG
#define LTTNG_UST_TRACEPOINT_CREATE_PROBES
#define LTTNG_UST_TRACEPOINT_DEFINE
#include "provider.h"
#define SITE(first, second) lttng_ust_tracepoint(bench, step, (long)(first), (long)(second))

#elif defined SITE_XRAY
/* Unless the event is volatile, clang drops the stores that fill it in. */
#define SITE(first, second)                                   \
    do {                                                      \
        volatile long event[2] = {(first), (second)};         \
        __xray_customevent((const char *)event, sizeof event); \
    } while (0)

#elif defined SITE_NONE
#define SITE(first, second) ((void)0)
#endif
