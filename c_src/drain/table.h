/* A hash table from keys of 64-bit words to values of any size. It grows, so a search takes the same time however many
 * rows, threads or processes there are. A value stays at its address until it is removed. */
#ifndef MARKPATCH_TABLE_H
#define MARKPATCH_TABLE_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

enum { LEAST_CHAIN_BITS = 8 };

/* A key. Its value follows it. */
struct table_entry {
    struct table_entry *next; /* in its chain */
    uint32_t hash, size;      /* `size` is in words */
    uint64_t key[];
};

/* A table of zeros is empty. */
struct table {
    struct table_entry **chains; /* null, or 2 to the power of `bits` */
    unsigned bits;
    size_t count;
};

static inline uint32_t table_hash(const uint64_t *key, size_t size)
{
    uint64_t hash = 0;

    for (size_t index = 0; index < size; index++)
        hash = ((hash << 27 | hash >> 37) ^ key[index]) * 0x9e3779b97f4a7c15u;
    return (uint32_t)(hash >> 32);
}

static inline size_t table_chain_count(const struct table *table)
{
    return table->chains ? (size_t)1 << table->bits : 0;
}

static inline struct table_entry **table_chain(const struct table *table, uint32_t hash)
{
    return &table->chains[hash >> (32 - table->bits)];
}

/* Returns the value of a key, or null. */
static inline void *table_find(const struct table *table, const uint64_t *key, size_t size)
{
    uint32_t hash = table_hash(key, size);

    for (struct table_entry *entry = table->chains ? *table_chain(table, hash) : NULL; entry; entry = entry->next) {
        size_t same = 0;

        if (entry->hash != hash || entry->size != size)
            continue;
        while (same < size && entry->key[same] == key[same])
            same++;
        if (same == size)
            return entry->key + size;
    }
    return NULL;
}

static inline void table_link(struct table *table, struct table_entry *entry)
{
    struct table_entry **chain = table_chain(table, entry->hash);

    entry->next = *chain;
    *chain = entry;
}

/* Doubles the number of chains. Returns false if there is no memory. */
static inline bool table_grow(struct table *table)
{
    struct table larger = {NULL, table->chains ? table->bits + 1 : LEAST_CHAIN_BITS, table->count};

    if (larger.bits == 32 || !(larger.chains = calloc((size_t)1 << larger.bits, sizeof *larger.chains)))
        return false;
    for (size_t index = 0; index < table_chain_count(table); index++) {
        for (struct table_entry *entry = table->chains[index], *next; entry; entry = next) {
            next = entry->next;
            table_link(&larger, entry);
        }
    }
    free(table->chains);
    *table = larger;
    return true;
}

/* Adds a key that the table does not have. Returns its value, which is all zeros, or null if there is no memory. */
static inline void *table_add(struct table *table, const uint64_t *key, size_t size, size_t value_size)
{
    struct table_entry *entry;

    if (2 * table->count >= table_chain_count(table) && !table_grow(table))
        return NULL;
    if (!(entry = calloc(1, sizeof *entry + 8 * size + value_size)))
        return NULL;
    entry->hash = table_hash(key, size);
    entry->size = (uint32_t)size;
    for (size_t index = 0; index < size; index++)
        entry->key[index] = key[index];
    table_link(table, entry);
    table->count++;
    return entry->key + size;
}

/* Removes a value, whose key has `size` words. */
static inline void table_remove(struct table *table, void *value, size_t size)
{
    struct table_entry *entry = (struct table_entry *)(void *)((uint64_t *)value - size) - 1;
    struct table_entry **link = table_chain(table, entry->hash);

    while (*link != entry)
        link = &(*link)->next;
    *link = entry->next;
    free(entry);
    table->count--;
}

/* Removes each value for which `lets_go` returns true. That function also frees whatever the value points to. */
static inline void table_sweep(struct table *table, bool (*lets_go)(void *value, void *context), void *context)
{
    for (size_t index = 0; index < table_chain_count(table); index++) {
        for (struct table_entry **link = &table->chains[index], *entry; (entry = *link);) {
            if (lets_go && !lets_go(entry->key + entry->size, context)) {
                link = &entry->next;
                continue;
            }
            *link = entry->next;
            free(entry);
            table->count--;
        }
    }
}

/* Frees a table with all its values, but not what those point to. */
static inline void table_free(struct table *table)
{
    table_sweep(table, NULL, NULL);
    free(table->chains);
}

#endif
