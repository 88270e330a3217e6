/* Pairs events for the tree, and queues the steps that draw it. markpatch/tracing/output/tree.py calls these functions.
 *
 * Those that return a bool return false if there is no memory.
 */
#include "growing.h"
#include "pairing.h"
#include "tree.h"

/* Returns an empty tree that adds its rows to `rows`, or null if there is no memory. */
DRAIN_PUBLIC struct tree *drain_new_tree(struct pairing *pairing, struct growing *rows, bool has_stacks)
{
    struct tree *tree = malloc(sizeof *tree);

    if (tree)
        *tree = (struct tree){.pairing = pairing, .rows = rows, .has_stacks = has_stacks};
    return tree;
}

DRAIN_PUBLIC void drain_free_tree(struct tree *tree)
{
    table_free(&tree->branches);
    table_free(&tree->trunks);
    free(tree->steps.data);
    free(tree->opening.data);
    free(tree);
}

/* Queues a step at the time of an event. `begun` is its span, or null. */
static void queue_step(struct tree *tree, enum step_kind kind, const struct begun *begun, const struct event *event)
{
    uint32_t event_size = kind == STEP_GIVES_UP ? 0 : event->size;
    struct step *step = append_item(&tree->steps, sizeof *step + event_size);

    if (!step) {
        tree->is_out_of_memory = true;
        return;
    }
    *step = (struct step){(uint32_t)sizeof *step + event_size, kind, event->time_ns, 0, 0};
    if (begun) {
        step->span = begun->number;
        step->call = begun->call;
    }
    copy_words(step + 1, event, event_size);
    tree->needs_sorting |= event->time_ns < tree->latest_ns;
    tree->latest_ns = event->time_ns;
}

/* Queues the steps for the next events of a trace. */
DRAIN_PUBLIC bool drain_queue_steps(struct tree *tree, const struct event_type *const *types, const struct event *event,
                                    size_t count)
{
    struct pairing *pairing = tree->pairing;

    for (; count--; event = next_event(event)) {
        struct span_key key = key_of(pairing, types, event);
        uint32_t role = role_of(pairing, event)->kind;
        struct open_span *span;

        for (; (span = span_to_give_up(pairing, &key, event)); release_span(pairing, span))
            queue_step(tree, STEP_GIVES_UP, span->start.begun, event);
        if (role == ROLE_BEGINS) {
            if (!begin_span(pairing, &key, event))
                return false;
            queue_step(tree, STEP_BEGINS, newest_span(pairing), event);
        } else if (role == ROLE_ENDS && (span = span_find(&pairing->table, &key))) {
            queue_step(tree, STEP_ENDS, span->start.begun, event);
            release_span(pairing, span);
        } else if (!is_gap(event)) {
            queue_step(tree, STEP_SHOWS, NULL, event);
        }
    }
    return !tree->is_out_of_memory;
}

/* Orders steps by their times, and then as they were queued. */
static int compare_steps(const void *one, const void *other)
{
    const struct step *left = *(const struct step *const *)one, *right = *(const struct step *const *)other;

    return left->time_ns != right->time_ns ? (left->time_ns < right->time_ns ? -1 : 1) : left < right ? -1 : 1;
}

/* Takes the queued steps in order of time, and adds their rows. */
DRAIN_PUBLIC bool drain_take_steps(struct tree *tree)
{
    size_t count = tree->steps.count;
    const struct step **steps = malloc((count + 1) * sizeof *steps);

    if (!steps)
        return false;
    for (size_t index = 0, at = 0; index < count; at += steps[index++]->size)
        steps[index] = (const struct step *)(const void *)(tree->steps.data + at);
    if (tree->needs_sorting)
        qsort(steps, count, sizeof *steps, compare_steps);
    for (size_t index = 0; index < count; index++)
        take_step(tree, steps[index]);
    free(steps);
    tree->steps.size = tree->steps.count = 0;
    tree->needs_sorting = false;
    return !tree->is_out_of_memory;
}

/* Adds the opening line of the latest span, if that still waits for the next event. */
DRAIN_PUBLIC bool drain_show_opening(struct tree *tree)
{
    show_opening(tree);
    return !tree->is_out_of_memory;
}

/* Takes the steps that are left, and then closes the open spans as unfinished. */
DRAIN_PUBLIC bool drain_end_tree(struct tree *tree)
{
    if (!drain_take_steps(tree))
        return false;
    close_all_spans(tree);
    return !tree->is_out_of_memory;
}
