# For use as a Meson subproject. It builds nothing: see docs/builds.md.
project('markpatch', version: '0.1.0', license: 'MIT', meson_version: '>=0.54')
header = declare_dependency(include_directories: include_directories('c_src/include'), version: meson.project_version())
meson.override_dependency('markpatch-header', header)
