# PKG_CONFIG_PATH=$(markpatch config --pkgconfig-dir) meson setup build && meson test -C build
# To find the header without pkg-config, put a clone of markpatch in subprojects/markpatch.
project('app', 'c')

app = executable('app', '../main.c', dependencies: dependency('markpatch-header', fallback: 'markpatch'))

test('audit', find_program('markpatch'), args: ['audit', '--require', 'word', app])
