# PKG_CONFIG_PATH=$(markpatch config --pkgconfig-dir) meson setup build && meson test -C build
# Or put a clone in subprojects/markpatch.
project('app', 'c')

app = executable('app', '../main.c', dependencies: dependency('markpatch-header', fallback: 'markpatch'))

test('audit', find_program('markpatch'), args: ['audit', '--require', 'word', app])
