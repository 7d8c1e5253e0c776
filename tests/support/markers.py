"""Assigns the pytest markers that pyproject.toml declares, from each test's fixtures, parameters and location."""

BY_FIXTURE = {"ffmpeg": "ffmpeg", "running_ray": "ray", "s3": "s3", "gcs": "clouds", "azure": "clouds"}
# A test that is parametrized with one of these strings gets its marker.
BY_PARAMETER = {"ray": "ray", "s3": "s3", "gcs": "clouds", "azure": "clouds"}
IMPLY_SLOW = {"ray", "s3", "clouds", "trainers"}

# Each entry is a file under tests/, or FILE::FUNCTION. A test of more than about four seconds belongs in "slow".
BY_LOCATION = {
    "ray": [
        "cli/test_commands.py::test_an_embedded_ray_stays_on_loopback_and_out_of_the_home",
        "cluster/test_autoscaling.py",
        "cluster/test_cluster.py",
        "cluster/test_submit.py",
        "cluster/test_slurm.py",
        "run/test_own_ray.py",
        "run/test_ray_private.py",
        "steps/test_map.py::test_a_model_runs_on_actors_with_their_own_gpus",
        "test_extending.py::test_a_step_that_no_embedded_node_can_run_is_an_error_and_no_wait",
        "test_extending.py::test_both_run_on_ray",
    ],
    "trainers": ["training/test_trainers.py"],
    "slow": [
        "api/test_load_dataset.py::test_a_robotics_folder",
        "api/test_saving.py::test_features_and_rows_round_trip_and_hugging_face_agrees",
        "api/test_views_and_stats.py::test_head_and_the_rejected_samples",
        "api/test_views_and_stats.py::test_sizes_and_hours_of_media",
        "cli/test_commands.py::test_a_failure_is_one_line_and_a_status",
        "editing/test_delete_and_compact.py::test_a_compaction_whose_copied_media_is_deleted_meanwhile_leaves_no_shard",
        "editing/test_delete_and_compact.py::test_by_a_list_of_keys",
        "editing/test_delete_and_compact.py::test_no_writer_loses_the_work_of_another",
        "editing/test_export.py::test_every_run_gives_the_same_bytes_also_after_a_kill",
        "editing/test_export.py::test_it_replaces_only_an_export_and_only_when_told",
        "editing/test_takedowns.py::test_a_killed_delete_is_finished_by_the_same_command_or_by_gc",
        "editing/test_takedowns.py::test_a_running_job_whose_files_a_delete_takes_makes_them_again",
        "features/test_against_ffmpeg.py",
        "features/test_media.py::test_optional_decoders_are_used_or_named",
        "features/test_segments.py::test_a_segment_is_those_samples_of_the_whole",
        "filters/test_against_duckdb.py::test_the_rows_are_the_same_and_statistics_rule_none_out",
        "run/test_crashes.py",
        "run/test_interruptions.py",
        "run/test_processes.py",
        "run/test_recipes.py::test_an_append_must_bring_the_code_that_the_recipe_names",
        "run/test_recipes.py::test_the_command_line_inherits_switches_too",
        "run/test_recovery.py",
        "run/test_reruns.py::test_an_overwrite_undoes_an_edit_only_if_told_to",
        "run/test_reruns.py::test_no_rerun_or_append_undoes_a_save_in_place",
        "run/test_resume.py::test_a_long_unit_keeps_its_finished_shards",
        "run/test_without_embedded_ray.py",
        "slow_steps/test_journal.py::test_a_signalled_job_keeps_its_rows",
        "sources/test_csv.py::test_cells_agree_with_the_csv_module",
        "sources/test_csv.py::test_unicode_is_never_taken_for_cp1252",
        "sources/test_fuzz.py",
        "sources/test_json.py::test_json_columns_agree_with_json_loads",
        "sources/test_many_files.py",
        "sources/test_remote_tar.py",
        "sources/test_tables.py::test_a_json_array_in_pieces_is_what_json_loads_gives",
        "sources/test_tables.py::test_every_format_gives_its_rows_and_a_large_file_is_split",
        "sources/test_tar_headers.py::test_the_reader_agrees_with_tarfile",
        "sources/test_tars.py::test_how_a_source_is_cut_does_not_change_the_rows",
        "status/test_status.py::test_a_signalled_driver_does_not_block_the_rerun",
        "steps/test_bad_media.py::test_a_media_file_of_no_bytes_is_a_bad_sample",
        "steps/test_map.py::test_a_dry_run_predicts_the_size_after_the_steps",
        "steps/test_transcode.py::test_rate_and_channels",
        "storage/test_s3_listing.py::test_only_large_folders_are_listed_apart",
        "storage/test_traffic.py",
        "table/test_lazy.py::test_more_shards_than_file_descriptors",
        "table/test_lifecycle.py",
        "table/test_released.py",
        "table/test_shards.py::test_only_one_oversized_row_passes_the_ceiling",
        "table/test_versions.py::test_an_append_costs_the_same_after_many",
        "table/test_versions.py::test_the_commands",
        "test_bounds.py",
        "test_docs.py",
        "training/test_batch_plans.py::test_each_row_comes_once_in_equal_steps_through_any_changes",
        "training/test_data_loader.py::test_real_workers_resume_with_any_ranks",
        "training/test_epochs.py::test_each_row_comes_once_through_any_changes",
        "training/test_loader.py::test_a_real_data_loader",
        "training/test_passes.py",
        "training/test_remote.py",
    ],
}

# These files and folders run first, so that no process is still busy with one when the others have finished.
LONGEST = (
    "tests/training/test_trainers.py",
    "tests/test_docs.py",
    "tests/cluster/",
    "tests/table/",
    "tests/run/",
)


def position_of(item):
    """Return a sort key that puts the longest files first."""
    return next((n for n, path in enumerate(LONGEST) if item.nodeid.startswith(path)), len(LONGEST))


def markers_of(item):
    """Return the names of the markers that a collected test gets."""
    file = item.nodeid.partition("::")[0].removeprefix("tests/")
    locations = {file, f"{file}::{item.originalname}"}
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = {marker for fixture, marker in BY_FIXTURE.items() if fixture in item.fixturenames}
    names |= {BY_PARAMETER[value] for value in parameters if isinstance(value, str) and value in BY_PARAMETER}
    names |= {marker for marker, listed in BY_LOCATION.items() if not locations.isdisjoint(listed)}
    return names | {"slow"} if names & IMPLY_SLOW else names
