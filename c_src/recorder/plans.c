/* Makes and keeps each probe's plan: the types of its fields, its catalog entry, and whether it has a fast path.
 *
 * A plan is made at a probe's first hit, which may be in a signal handler. So plans come from the session's own pool,
 * are linked in without a lock, and are never freed.
 */
#include "event.h"
#include "quick.h"

static bool is_same_text(const char *left, const char *right)
{
    for (; *left == *right; left++, right++)
        if (!*left)
            return true;
    return false;
}

/* Returns zeroed memory, or null if the pool is used up. */
static void *allocate(struct trace_session *session, size_t size)
{
    size_t used = __atomic_load_n(&session->pool_used, __ATOMIC_RELAXED);

    size = (size + 15) & ~(size_t)15;
    do {
        if (size > TRACE_POOL_SIZE - used)
            return NULL;
    } while (!__atomic_compare_exchange_n(&session->pool_used, &used, used + size, true, __ATOMIC_RELAXED,
                                          __ATOMIC_RELAXED));
    return session->pool + used;
}

static struct trace_plan **bucket_of(struct trace_session *session, const char *name)
{
    return &session->plans[trace_bucket(trace_hash(name))];
}

static bool is_same_field(const struct trace_field *left, const struct trace_field *right)
{
    return left->type.kind == right->type.kind && left->type.size == right->type.size && left->limit == right->limit &&
           left->number == right->number && left->limiters == right->limiters;
}

/* Whether a plan was made for this probe. A marker's fields follow from its format, so those are not compared. */
static bool is_plan_of(const struct trace_plan *plan, const struct trace_probe *probe)
{
    if (plan->kind != probe->kind || !is_same_text(plan->name, probe->name) ||
        !is_same_text(plan->format, probe->format))
        return false;
    if (probe->kind == PROBE_MARKER)
        return true;
    if (plan->count != probe->count || plan->is_followed_jump != probe->is_followed_jump)
        return false;
    for (unsigned index = 0; index < probe->count; index++)
        if (!is_same_field(&plan->fields[index], &probe->fields[index]))
            return false;
    return is_same_text(plan->field_names, probe->field_names);
}

static const struct trace_plan *find_plan(struct trace_session *session, const struct trace_probe *probe)
{
    /* Pairs with the exchange in link_plan. */
    const struct trace_plan *plan = __atomic_load_n(bucket_of(session, probe->name), __ATOMIC_ACQUIRE);

    while (plan && !is_plan_of(plan, probe))
        plan = plan->next;
    return plan;
}

/* Returns a plan with space for `probe->count` fields and with copies of the probe's texts, or null.
 * The texts lie as they do in a catalog entry, and are followed by space for the entry's struct trace_event_type. */
static struct trace_plan *new_plan(struct trace_session *session, const struct trace_probe *probe)
{
    size_t name_size = trace_text_size(probe->name), format_size = trace_text_size(probe->format);
    size_t names_size = trace_text_size(probe->field_names);
    size_t type_size = sizeof(struct trace_event_type) + probe->count * sizeof(struct field_type);
    struct trace_plan *plan = allocate(session, sizeof *plan + probe->count * sizeof *plan->fields + name_size +
                                                    format_size + names_size + type_size);
    char *texts;

    if (!plan)
        return NULL;
    texts = (char *)(plan->fields + probe->count);
    plan->name = __builtin_memcpy(texts, probe->name, name_size);
    plan->format = __builtin_memcpy(texts + name_size, probe->format, format_size);
    plan->field_names = __builtin_memcpy(texts + name_size + format_size, probe->field_names, names_size);
    plan->kind = probe->kind;
    plan->is_function = probe->kind == PROBE_FUNCTION_ENTRY || probe->kind == PROBE_FUNCTION_RETURN;
    plan->is_followed_jump = probe->is_followed_jump;
    plan->follows_tail_call = probe->is_followed_jump || probe_is_tail_target(probe->kind);
    return plan;
}

/* Whether a plan's hits may take the fast path of quick.h, which only copies integers. */
static bool may_be_quick(const struct trace_session *session, const struct trace_plan *plan)
{
    for (uint32_t index = 0; index < plan->count; index++)
        if (!type_is_integer(plan->fields[index].type))
            return false;
    return needs_no_slow_path(session, plan);
}

/* Tells the tool the kind and the fields of a plan's events. The plan is usable only if the catalog has space. */
static void publish_event_type(struct trace_session *session, struct trace_plan *plan)
{
    struct trace_event_type *type = (void *)((uintptr_t)plan->field_names + trace_text_size(plan->field_names));
    int entry;

    type->kind = plan->kind;
    type->count = (unsigned char)plan->count;
    for (uint32_t index = 0; index < plan->count; index++) {
        type->fields[index] = plan->fields[index].type;
        plan->has_strings |= type_is_string(plan->fields[index].type);
    }
    entry = markpatch_trace_publish(session->shared, ENTRY_EVENT_TYPE, plan->name, plan->format,
                                    (size_t)((const char *)(type->fields + plan->count) - plan->format));
    plan->entry = (uint32_t)entry;
    plan->usable = entry >= 0;
    if (plan->usable && may_be_quick(session, plan))
        plan->plain_size = size_of_values(plan);
}

/* Makes a finished plan known to other threads. */
static const struct trace_plan *link_plan(struct trace_session *session, struct trace_plan *plan)
{
    struct trace_plan **bucket = bucket_of(session, plan->name);

    markpatch_trace_name_span(plan);
    plan->next = __atomic_load_n(bucket, __ATOMIC_RELAXED);
    /* Pairs with the load in find_plan. */
    while (!__atomic_compare_exchange_n(bucket, &plan->next, plan, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
        continue;
    return plan;
}

const struct trace_plan *markpatch_trace_marker_plan(struct trace_session *session, const char *name,
                                                     const char *format)
{
    struct trace_probe probe = {.kind = PROBE_MARKER, .name = name, .format = format, .field_names = ""};
    const struct trace_plan *known = find_plan(session, &probe);
    struct trace_plan *plan;
    int count;

    if (known)
        return known;
    probe.count = markpatch_trace_most_fields(format);
    if (!(plan = new_plan(session, &probe)))
        return NULL;
    if ((count = markpatch_trace_read_format(format, plan->fields, probe.count)) >= 0) {
        plan->count = (uint32_t)count;
        publish_event_type(session, plan);
    } else { /* the tool reads the format too, and tells the user what is wrong with it */
        markpatch_trace_publish(session->shared, ENTRY_FORMAT, name, format, trace_text_size(format));
    }
    return link_plan(session, plan);
}

const struct trace_plan *markpatch_trace_probe_plan(struct trace_session *session, const struct trace_probe *probe)
{
    const struct trace_plan *known = find_plan(session, probe);
    struct trace_plan *plan;

    if (known)
        return known;
    if (!(plan = new_plan(session, probe)))
        return NULL;
    plan->count = probe->count;
    __builtin_memcpy(plan->fields, probe->fields, probe->count * sizeof *plan->fields);
    if (probe_is_tail_target(probe->kind))
        plan->usable = true; /* it has no events for the tool to know of */
    else
        publish_event_type(session, plan);
    return link_plan(session, plan);
}

void *markpatch_trace_spare_memory(struct trace_session *session, size_t size)
{
    bool is_short = __atomic_load_n(&session->pool_used, __ATOMIC_RELAXED) > TRACE_POOL_SIZE / 4 * 3;

    return is_short ? NULL : allocate(session, size);
}

const struct trace_plan *markpatch_trace_cache_plan(struct trace_session *session, struct trace_key key,
                                                    const struct trace_plan *plan)
{
    struct trace_cached_plan **bucket = &session->cached_plans[trace_bucket_of(key)], *cached;

    if (!plan || !(cached = markpatch_trace_spare_memory(session, sizeof *cached))) /* It is never freed. */
        return plan;
    *cached = (struct trace_cached_plan){key, plan, __atomic_load_n(bucket, __ATOMIC_RELAXED)};
    /* Pairs with the load in find_cached. */
    while (!__atomic_compare_exchange_n(bucket, &cached->next, cached, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
        continue;
    return plan;
}

void markpatch_trace_forget(struct trace_session *session)
{
    for (unsigned index = 0; index < TRACE_BUCKETS; index++)
        __atomic_store_n(&session->cached_plans[index], NULL, __ATOMIC_RELAXED);
}
