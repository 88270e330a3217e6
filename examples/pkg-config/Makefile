# PKG_CONFIG_PATH=$(markpatch config --pkgconfig-dir) make
CFLAGS += $(shell pkg-config --cflags markpatch-header) -O2

.DELETE_ON_ERROR:
app: ../main.c
	$(CC) $(CFLAGS) $< -o $@
	markpatch audit --require word $@
