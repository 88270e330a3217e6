"""Finds out which functions a trace would refuse, by planning their probes as it would. This only reads."""

from collections.abc import Iterable, Sequence

from markpatch.elf.file import ElfFile
from markpatch.patching.site_finder import FRESHLY_LOADED, RunningCode
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import Probe, ProbeKind, UnpatchableError
from markpatch.probes.tail_calls import tail_target_keys
from markpatch.progress import tracked
from markpatch.targets.process import lifecycle_hooks
from markpatch.targets.process.module_cache import ModuleCache


def function_refusals(
    module_cache: ModuleCache,
    file: ElfFile,
    keys: Sequence[ProbeKey],
    running: RunningCode = FRESHLY_LOADED,
    present: Iterable[ProbeKey] = (),
) -> dict[ProbeKey, str]:
    """Return the reason for each probe that is refused. `present` are the probes that a process has on already.

    A trace also patches tail targets and hooks, which may need the same bytes, so those are planned too.
    """
    refusals: dict[ProbeKey, str] = {}
    probes: dict[ProbeKey, Probe] = {}
    targets = tail_target_keys(keys, lambda key: module_cache.describe(file, key))
    hooks = [ProbeKey(ProbeKind.HOOK, name) for name in module_cache.points(file) if lifecycle_hooks.kind_of(name)]
    for key in tracked([*present, *keys, *targets, *hooks, *module_cache.lookups(file)], "reading functions"):
        try:
            probes[key] = module_cache.describe(file, key)
        except UnpatchableError as why:
            refusals[key] = str(why)
    refused_functions = {key.place for key in refusals if key.function}
    probes = {key: probe for key, probe in probes.items() if key.place not in refused_functions}
    return refusals | module_cache.plan(file, probes, running).refusals if probes else refusals
