"""markpatch beside its peers. Each comparison is a module with a TITLE, a METHOD and a generator, `rows`."""
