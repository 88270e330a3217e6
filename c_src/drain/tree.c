/* Tells which spans of a thread are inside which, and adds a row for each line of the tree. */
#include "tree.h"

#include "growing.h"

enum { SPARE_TRUNKS = 1024 };

/* What is drawn of one thread. */
struct trunk {
    uint32_t pid, tid;
    struct branch *innermost;
    uint64_t rooted; /* the tree's `rooted_count` when its outermost span began */
    size_t depth;    /* how many spans are open */
};

/* A span that is drawn as open in its thread. */
struct branch {
    struct trunk *trunk;
    struct branch *outer, *inner;
    uint64_t began_ns;
    uint64_t call;  /* for a function, the stack pointer that it began with; otherwise 0 */
    uint32_t entry; /* of its first event */
    bool is_over;   /* It is to be taken as left, unless it returns before the next call begins. */
};

static uint64_t trunk_key(const struct event *event)
{
    return (uint64_t)event->pid << 32 | event->tid;
}

static bool is_bare_trunk(void *trunk, void *unused)
{
    (void)unused;
    return !((struct trunk *)trunk)->innermost;
}

/* Returns the trunk of an event's thread, which may be new; or null if there is no memory. */
static struct trunk *trunk_for(struct tree *tree, const struct event *event)
{
    uint64_t key = trunk_key(event);
    struct trunk *trunk = table_find(&tree->trunks, &key, 1);

    if (trunk)
        return trunk;
    if (tree->trunks.count >= tree->most_trunks) {
        table_sweep(&tree->trunks, is_bare_trunk, NULL);
        tree->most_trunks = 2 * tree->trunks.count + SPARE_TRUNKS;
    }
    if ((trunk = table_add(&tree->trunks, &key, 1, sizeof *trunk)))
        *trunk = (struct trunk){.pid = event->pid, .tid = event->tid};
    return trunk;
}

/* Returns how many spans one is inside, though it may stop counting at DEEPEST. */
static size_t depth_of(const struct branch *branch)
{
    size_t depth = 0;

    if (!branch->inner)
        return branch->trunk->depth - 1;
    while (depth < DEEPEST && (branch = branch->outer))
        depth++;
    return depth;
}

/* Adds a row at a depth, with copies of its events. Either of those may be null. */
static void add_tree_row(struct tree *tree, struct tree_row row, size_t depth, const struct event *first,
                         const struct event *last)
{
    size_t first_size = first ? first->size : 0, last_size = last ? last->size : 0;
    char *added = append_item(tree->rows, sizeof row + first_size + last_size);

    if (!added) {
        tree->is_out_of_memory = true;
        return;
    }
    row.size = (uint32_t)(sizeof row + first_size + last_size);
    row.depth = depth < DEEPEST ? (uint32_t)depth : DEEPEST;
    *(struct tree_row *)(void *)added = row;
    copy_words(added + sizeof row, first, first_size);
    copy_words(added + sizeof row + first_size, last, last_size);
}

static struct tree_row row_of_branch(const struct branch *branch, enum line_kind kind)
{
    const struct trunk *trunk = branch->trunk;

    return (struct tree_row){.kind = kind, .pid = trunk->pid, .tid = trunk->tid, .entry = branch->entry};
}

static const struct event *pending_event(const struct tree *tree)
{
    return (const struct event *)(const void *)tree->opening.data;
}

void show_opening(struct tree *tree)
{
    const struct branch *branch = tree->pending;

    if (branch)
        add_tree_row(tree, row_of_branch(branch, LINE_OPENS), depth_of(branch), pending_event(tree), NULL);
    tree->pending = NULL;
}

static void remove_branch(struct tree *tree, struct branch *branch)
{
    *(branch->inner ? &branch->inner->outer : &branch->trunk->innermost) = branch->outer;
    if (branch->outer)
        branch->outer->inner = branch->inner;
    branch->trunk->depth--;
    table_remove(&tree->branches, branch, 1);
}

/* Closes a span. With no last event it is unfinished. */
static void close_branch(struct tree *tree, struct branch *branch, const struct event *last)
{
    bool is_one_line = tree->pending == branch;
    struct tree_row row = row_of_branch(branch, is_one_line ? LINE_OF_SPAN : LINE_CLOSES);
    struct trunk *trunk = branch->trunk;
    uint64_t call = branch->call;

    if (is_one_line)
        tree->pending = NULL;
    show_opening(tree);
    row.is_finished = last != NULL;
    row.duration_ns = last && last->time_ns > branch->began_ns ? last->time_ns - branch->began_ns : 0;
    add_tree_row(tree, row, depth_of(branch), is_one_line ? pending_event(tree) : NULL, last);
    remove_branch(tree, branch);
    /* The calls that it was a tail call of must end too. */
    for (struct branch *outer = trunk->innermost; last && call && outer && outer->call == call; outer = outer->outer)
        outer->is_over = true;
}

/* Returns whether a span is a call that began no higher on the stack than another did. */
static bool is_at_or_below(const struct branch *branch, uint64_t call)
{
    return branch->call && branch->call <= call;
}

/* Closes the calls that an exception or a longjmp has left, as a new call with this stack pointer shows.
 *
 * A call with the stack pointer of the innermost is its tail call, unless there is a sign that the other was left. */
static void close_calls_left(struct tree *tree, struct trunk *trunk, uint64_t call)
{
    if (trunk->innermost && trunk->innermost->call == call && !trunk->innermost->is_over)
        return;
    while (trunk->innermost && is_at_or_below(trunk->innermost, call))
        close_branch(tree, trunk->innermost, NULL);
}

static void begin_branch(struct tree *tree, const struct step *step)
{
    const struct event *event = event_of_step(step);
    struct trunk *trunk = trunk_for(tree, event);
    struct branch *branch;

    if (trunk)
        close_calls_left(tree, trunk, step->call);
    show_opening(tree);
    tree->opening.size = 0;
    if (!trunk || !append_event(&tree->opening, event) ||
        !(branch = table_add(&tree->branches, &step->span, 1, sizeof *branch))) {
        tree->is_out_of_memory = true;
        return;
    }
    *branch = (struct branch){trunk, trunk->innermost, NULL, event->time_ns, step->call, entry_of(event), false};
    if (trunk->innermost)
        trunk->innermost->inner = branch;
    else
        trunk->rooted = ++tree->rooted_count;
    trunk->innermost = tree->pending = branch;
    trunk->depth++;
    if (tree->has_stacks)
        show_opening(tree);
}

/* Ends a span, after the calls inside it that can no longer return. With no last event it is unfinished. */
static void end_branch(struct tree *tree, struct branch *branch, const struct event *last)
{
    struct trunk *trunk = branch->trunk;

    while (trunk->innermost != branch && is_at_or_below(trunk->innermost, branch->call))
        close_branch(tree, trunk->innermost, NULL);
    close_branch(tree, branch, last);
}

static void show_event(struct tree *tree, const struct event *event)
{
    uint64_t key = trunk_key(event);
    const struct trunk *trunk = table_find(&tree->trunks, &key, 1);
    struct tree_row row = {.kind = LINE_OF_EVENT, .pid = event->pid, .tid = event->tid, .entry = entry_of(event)};

    show_opening(tree);
    add_tree_row(tree, row, trunk ? trunk->depth : 0, event, NULL);
}

void take_step(struct tree *tree, const struct step *step)
{
    bool is_end = step->kind == STEP_ENDS || step->kind == STEP_GIVES_UP;
    struct branch *ended = is_end ? table_find(&tree->branches, &step->span, 1) : NULL;

    if (step->kind == STEP_BEGINS)
        begin_branch(tree, step);
    else if (ended)
        end_branch(tree, ended, step->kind == STEP_ENDS ? event_of_step(step) : NULL);
    else if (step->kind != STEP_GIVES_UP) /* That may be the last event of a span which is drawn as unfinished. */
        show_event(tree, event_of_step(step));
}

/* Adds a trunk's address to a struct growing that has space for it, and has the table keep it. */
static bool list_trunk(void *trunk, void *list)
{
    *(struct trunk **)append_item(list, sizeof trunk) = trunk;
    return false;
}

static int compare_trunks(const void *one, const void *other)
{
    return (*(struct trunk *const *)one)->rooted < (*(struct trunk *const *)other)->rooted ? -1 : 1;
}

void close_all_spans(struct tree *tree)
{
    struct growing list = {0};
    struct trunk **trunks = space_after(&list, (tree->trunks.count + 1) * sizeof *trunks);

    if (!trunks) {
        tree->is_out_of_memory = true;
        return;
    }
    table_sweep(&tree->trunks, list_trunk, &list);
    qsort(trunks, list.count, sizeof *trunks, compare_trunks);
    for (size_t index = 0; index < list.count; index++)
        while (trunks[index]->innermost)
            close_branch(tree, trunks[index]->innermost, NULL);
    free(trunks);
}
