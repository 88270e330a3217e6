"""Decides which cases `make test` runs, and which it leaves to `make test-exhaustive`.

`make test` runs every test function that is not marked `exhaustive`, but only a sample of its cases. This module gives
that mark to the other cases. It also thins the widest cross products, so that CI has time for every test.
"""

import itertools
from collections import defaultdict

import pytest

from support.tools import ISAS

# Of these tests, `make test` runs one case for each instruction set. They cover files, objects, the runtime and,
# where no emulator is needed, processes. Names are FILE::FUNCTION, without the folder, the suffix and `test_`.
ON_EVERY_ISA = {
    "linked_fixes::a_fix_uses_its_own_data_and_the_targets",
    "trace::every_kind_of_value",
    "outside::the_executables_probe_in_a_library",
    "flag_builds::every_form",
    "matrix::build",
    "audit_clean::matrix",
    "objects_matrix::build",
    "patch::patched_programs_run",
    "call_patches::every_register_is_kept",
    "wrapped_entries::each_call_enters_the_wrapper_once",
    "fence_anywhere::a_fenced_file_can_be_fenced_and_switched",
    "usdt_patching::every_operand_form",
    "own_unwinder::probes_in_a_file",
    "runtime::behaviour_on_other_instruction_sets",
}

# These tests take seconds even when their builds are cached, so `make test` runs none of their cases.
SLOW = {
    "trace_go_seccomp::each_way_to_install_one_is_found_without_symbols",
    "fuzz::no_traceback_hang_or_runaway_memory",
    "random_traces::damaged_events_under_the_sanitizers",
    "system_files::no_crash_and_no_false_error",
    "outside::signals_and_blocked_calls_are_undisturbed",
    "trace_harmless::after_a_kill_hits_fall_silent_and_the_next_trace_or_switch_cleans_up",
    "trace_harmless::attaching_and_detaching_under_signals",
    "trace_harmless::the_tool_is_killed_at_random_instants",
    "usdt_debian::java_runs_with_every_site_patched",
    "install::without_a_compiler_the_command_is_a_python_script",
    "probe_points::what_is_taken_for_certain_in_stripped_thumb_code_is_what_the_symbols_say",
    "usdt_debian::python_runs_its_tests_with_every_probe_on",
    "usdt_debian::postgres_runs_sql_with_its_probes_on",
    "usdt_debian::a_32_bit_python_works_with_every_probe_on",
    "trace_debian::a_running_postgres_under_pgbench",
    "trace_debian::hotspots_collections_and_classes",
    "outside::the_tool_and_a_busy_runtime_never_undo_each_other",
    "outside::the_tool_may_be_killed_at_any_moment",
    "functions::busy_threads_are_patched_and_put_back",
    "header_forms::a_class_for_a_string_does_not_compile",
    "audit_alarms::work_and_memory_grow_linearly_with_the_slots_of_a_function",
}

# Like the guests, the largest cases of these tests take minutes.
LONG = {"live_fixes::a_wrapper_goes_in_and_out_under_eight_busy_threads"}

# The next two tables keep CI within its time. With --all-combinations they do not apply.

# Of these cross products, only enough cases run for each pair of values to meet once: each compiler with each linker,
# each linker with each instruction set, and so on.
PAIRWISE = {
    "linked_fixes::objects_from_any_compiler_and_flags",
    "matrix::build",
    "audit_clean::matrix",
    "audit_clean::jump_tables_and_cold_parts",
    "audit_clean::switchable_exactly_when_writing_the_slot_fires_the_probe",
    "audit_alarms::sanitized_builds",
    "header::strict_c99",
    "header::cxx_copies",
    "diff::inlining_is_no_move",
    "patch::patched_programs_run",
    "usdt_values::thread_local_operands",
    "patchelf::the_tool_reads_and_switches_it",
}

# Of these, which cost more for each case, only enough cases run for each value of each parameter to occur once.
EACH_VALUE = {
    "stale_memory::a_variable_that_no_caller_holds",
    "patched_functions::a_patch_that_returns_early_and_one_at_the_return",
    "flag_builds::a_library_is_switched_apart_from_its_program",
    "flag_builds::an_off_flag_adds_one_instruction_to_a_loop",
    "flags::objects_and_archives",
    "flags::a_wrapped_function_keeps_its_flag",
    "live_flags::a_traced_function_is_switched_meanwhile",
    "live_flags::a_wrapped_function_is_switched_meanwhile",
    "live_flags::an_earlier_release_switches_the_markers_and_no_flag",
    "linked_fixes::a_fix_imports_what_the_target_does_not",
    "wrapped_imports::each_form_of_plt",
    "unwinding::gdb_unwinds_from_each_instruction_of_a_patched_probe",
    "trace_privileges::a_worker_cannot_reach_its_parents_events",
    "objects_matrix::build",
    "objects_matrix::a_partial_link",
    "fence_anywhere::random_instructions",
    "patch_anywhere::what_show_prints_can_be_assembled",
    "patch_anywhere::moved_instructions_of_an_object",
    "header_once::a_probe_and_a_hook_share_one_evaluation",
    "header_forms::a_scope_ends_on_every_way_out",
    "patchelf::the_runtime_and_its_modules_find_each_other",
    "patchelf::the_runtime_and_the_released_headers_modules_find_each_other",
}


def select(items, all_combinations):
    """Mark the cases outside the sample as `exhaustive`, and return the cases that are to run at all."""
    tests = defaultdict(list)
    for item in items:
        tests[short_name(item)].append(item)
    kept = set()
    for name, cases in tests.items():
        sample = _sample(name, [case for case in cases if not _is_slow(case)])
        for case in cases:
            if case not in sample:
                case.add_marker(pytest.mark.exhaustive)
        kept.update(sample, cases if all_combinations else _cases_for_ci(name, cases))
    return _longest_first([item for item in items if item in kept])


def _longest_first(items):
    """Order the cases so that those which take minutes start at once, and no worker is left with one at the end.

    Each worker starts on an equal share of the list. So the guests go first, and the other long cases just past the
    middle, where a share begins.
    """
    long = [item for item in items if short_name(item) in LONG]
    rest = sorted((item for item in items if item not in long), key=lambda item: item.path.parent.name != "guests")
    middle = len(items) // 2 + 2
    return [*rest[:middle], *long, *rest[middle:]]


def short_name(item):
    """Return the name of a case's test function, as the tables above spell it."""
    return f"{item.path.stem.removeprefix('test_')}::{item.originalname.removeprefix('test_')}"


def covering(values, strength):
    """Return a few cases that between them have every combination of `strength` values. `values` has each case's."""
    combinations = {case: set(itertools.combinations(sorted(own), strength)) for case, own in values.items()}
    missing = set().union(*combinations.values())
    chosen = []
    while missing:
        best = max(combinations, key=lambda case: len(combinations[case] & missing))
        chosen.append(best)
        missing -= combinations[best]
    return chosen


def _cases_for_ci(name, cases):
    cases = [case for case in cases if not case.get_closest_marker("on_request")]
    if name in PAIRWISE | EACH_VALUE:
        return covering({case: _values(case) for case in cases}, strength=2 if name in PAIRWISE else 1)
    return cases


def _is_slow(case):
    return short_name(case) in SLOW or any(map(case.get_closest_marker, ("exhaustive", "kernels", "on_request")))


def _sample(name, cases):
    """Return the cases for `make test`: the first, or for ON_EVERY_ISA one for each instruction set."""
    if name not in ON_EVERY_ISA:
        return cases[:1]
    sample = []
    for turn, isa in enumerate(ISAS):
        own = [case for case in cases if isa in _values(case)]
        if own:
            sample.append(own[turn * len(own) // len(ISAS)])  # so that the other axes vary too
    return sample


def _values(case):
    """Return the values of a case's parameters. Each part of a build's name, as in fixtures/Makefile, is one value."""
    values = set()
    for parameter, value in case.callspec.params.items():
        parts = str(value).split("-")
        values.update(parts if parts[0] in ISAS else [f"{parameter}={value}"])
    return values
