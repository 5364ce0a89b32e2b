//! The `cuda-pinned` command, run as a user runs it. No case uses a GPU.

use std::ffi::OsStr;
use std::process::{Command, Output};
use std::{fs, io};

use cuda_pinned_rig::data;
use serde_json::Value;

const MIB: usize = 1 << 20;

/// The command, on a machine where it finds no GPU.
fn command<A: AsRef<OsStr>>(arguments: impl IntoIterator<Item = A>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cuda-pinned"));
    command.args(arguments).env("CUDA_VISIBLE_DEVICES", "-1");
    command
}

fn run(arguments: &str) -> Output {
    command(arguments.split_whitespace()).output().unwrap()
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

#[track_caller]
fn printed(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    text(&output.stdout).into()
}

#[track_caller]
fn object(output: Output) -> Value {
    let object: Value = serde_json::from_str(&printed(output)).unwrap();
    assert_eq!(object["ok"], true);
    object
}

#[track_caller]
fn assert_fails(arguments: &str, status: i32, cause: &str) {
    let output = run(arguments);
    let said = text(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    assert_eq!(said.lines().count(), 1, "{said}");
    assert!(
        said.starts_with("error: ") && said.contains(cause),
        "{said}"
    );

    let output = run(&format!("--json {arguments}"));
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    let object: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(object["ok"], false);
    assert!(object["error"].as_str().unwrap().contains(cause));
}

fn column<'a>(list: &'a Value, field: &str) -> Vec<&'a Value> {
    let list = list.as_array().unwrap();
    list.iter().map(|item| &item[field]).collect()
}

#[test]
fn without_a_gpu_the_round_trip_says_why_in_one_line_and_shows_no_speed() {
    let output = run("");
    let said = text(&output.stderr);
    assert!(said.starts_with("No GPU"), "{said}");
    assert_eq!(said.lines().count(), 1, "{said}");
    let shown = printed(output);
    for word in ["Simulator", "every byte matches", "pinned", "pageable"] {
        assert!(shown.contains(word), "{shown}");
    }
    assert!(!shown.contains("/s"), "{shown}");
}

#[test]
fn the_simulators_json_has_no_speed_and_no_progress_is_drawn_off_a_terminal() {
    let output = run("--sim --json");
    assert_eq!(text(&output.stderr), "");
    let report = object(output);
    assert_eq!(report["machine"]["simulated"], true);
    assert_eq!(report["bytes"], 4 * MIB);
    assert_eq!(
        column(&report["ways"], "name"),
        ["pinned", "pageable", "staged"]
    );
    for way in report["ways"].as_array().unwrap() {
        assert_eq!(way.get("upload_gb_per_s"), Some(&Value::Null));
        assert_eq!(way.get("download_gb_per_s"), Some(&Value::Null));
    }
}

#[test]
fn files_of_any_length_are_sent_whole() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("data");
    for bytes in [0, 1, 34, MIB - 1, MIB, 2 * MIB + 1] {
        fs::write(&path, data::random::<u8>(bytes, 1)).unwrap();
        let report = object(command(["--sim", "--json"]).arg(&path).output().unwrap());
        assert_eq!(report["bytes"], bytes);
        assert_eq!(report["file"], path.to_str().unwrap());
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_pipe_is_sent_whole_and_memory_does_not_grow_with_it() {
    let mut child = command(["--sim", "--json", "-"])
        .stdin(std::process::Stdio::piped())
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    let mut pipe = child.stdin.take().unwrap();
    let piece = data::random::<u8>(MIB, 2);
    let [early, late] = [8, 48].map(|pieces| {
        (0..pieces).for_each(|_| io::Write::write_all(&mut pipe, &piece).unwrap());
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        let kib = peak.unwrap().trim_end_matches("kB").trim();
        kib.parse::<usize>().unwrap() << 10
    });
    assert!(late < early + 16 * MIB, "from {early} to {late} bytes");
    drop(pipe);
    assert_eq!(object(child.wait_with_output().unwrap())["bytes"], 56 * MIB);
}

#[test]
#[cfg(target_os = "linux")]
fn an_odd_file_name_works_and_is_printed_as_text() {
    use std::os::unix::ffi::OsStrExt;

    let folder = tempfile::tempdir().unwrap();
    let name = OsStr::from_bytes(b"-a b\n\x1b[2J\xff");
    let send = |flags: &[&str]| {
        let mut command = command(flags);
        command.arg("--").arg(name).current_dir(&folder);
        command.output().unwrap()
    };
    let escaped = r"-a b\n\u{1b}[2J\xFF";
    assert!(text(&send(&["--sim"]).stderr).contains(escaped));
    fs::write(folder.path().join(name), "abc").unwrap();
    assert!(printed(send(&["--sim"])).contains(escaped));
    assert_eq!(object(send(&["--sim", "--json"]))["bytes"], 3);
}

#[test]
fn what_cannot_be_read_or_found_is_one_line() {
    assert_fails("no-such-file", 1, "cannot open \"no-such-file\"");
    assert_fails("src", 1, "src");
    for name in ["", "info", "bench"] {
        assert_fails(&format!("{name} --gpu"), 1, "no GPU");
    }
}

#[test]
fn a_bad_command_line_is_one_line() {
    assert_fails("--fast", 2, "--fast");
    assert_fails("--sim info --gpu", 2, "not both");
    assert_fails("Cargo.toml info", 2, "not both");
    assert_fails("bench --set sizes", 2, "KEY=VALUES");
    assert_fails("bench --cpus 0", 2, "--cpus");
}

#[test]
fn a_closed_pipe_is_no_failure_and_hides_none() {
    for (arguments, status) in [
        ("--sim", 0),
        ("info --json", 0),
        ("bench --list", 0),
        ("--help", 0),
        ("no-such-file --json", 1),
    ] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let mut command = command(arguments.split(' '));
        command.stdout(writer.try_clone().unwrap()).stderr(writer);
        assert_eq!(
            command.status().unwrap().code(),
            Some(status),
            "{arguments}"
        );
    }
}

#[test]
#[cfg(target_os = "linux")]
fn output_that_cannot_be_written_is_a_failure() {
    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    let output = command(["info"]).stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(text(&output.stderr).contains("standard output"));
}

#[test]
fn info_works_with_no_gpu_and_on_the_simulator() {
    let shown = printed(run("info"));
    assert!(shown.contains("none: ") && shown.contains("Room to pin"));
    let none = object(run("info --json"));
    assert!(none["device"].is_null() && none["no_gpu"].is_string());
    assert!(none["host"]["cpus"].as_u64().unwrap() > 0);
    let simulated = object(run("info --json --sim"));
    assert_eq!(simulated["device"]["simulated"], true);
}

#[test]
fn every_listed_benchmark_runs_on_the_simulator_and_shows_nothing_timed() {
    let listed = object(run("bench --list --json"));
    let report = object(run("bench --sim --json --check"));
    let ran = column(&report["rows"], "benchmark");
    for name in column(&listed["benchmarks"], "name") {
        assert!(ran.contains(&name), "{name} gave no row");
    }
    for row in report["rows"].as_array().unwrap() {
        assert!(row["ratio"].is_null() && row["met"].is_null(), "{row}");
        if ["GB/s", "M/s", "us"].contains(&row["unit"].as_str().unwrap()) {
            assert!(row["ours"].is_null() && row["baseline"].is_null(), "{row}");
        }
    }
}

#[test]
fn settings_reach_the_benchmarks_that_they_name() {
    let report = object(run(
        "bench alloc copy --sim --json --set sizes=4K,5000 --set copy.sizes=1K --set threads=2",
    ));
    assert_eq!(column(&report["rows"], "bytes"), [4096, 5000, 1024, 1024]);
    assert_eq!(report["rows"][0]["parameters"]["threads"], "2");
    let one_process = "bench staged --sim --json --set sizes=64 --set also_on_cpus=none";
    assert_eq!(object(run(one_process))["rows"][0]["bytes"], 64);
}

#[test]
fn unknown_names_and_bad_settings_are_refused_before_anything_runs() {
    assert_fails("bench nothing", 1, "there are: alloc");
    assert_fails("bench alloc --set slots=2", 1, "\"slots\"");
    for value in ["", "0", "-1", "4X", "1,,2", "99999999999999999G"] {
        let arguments = format!("bench alloc --set sizes={value}");
        assert_fails(&arguments, 1, "not a positive number");
    }
    assert_fails("bench --sim --save no/such/folder", 1, "cannot write");
}

#[test]
fn a_failing_benchmark_fails_the_run_and_lets_the_others_finish() {
    let arguments = "bench alloc latency --sim --set alloc.sizes=1048576G";
    assert_fails(arguments, 1, "alloc failed");
    let output = run(&format!("{arguments} --json"));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(column(&report["failures"], "benchmark"), ["alloc"]);
    assert_eq!(report["rows"][0]["benchmark"], "latency");
}

#[test]
fn any_setting_beyond_the_machine_fails_in_one_line() {
    assert_fails(
        "bench --sim --set sizes=1000000G",
        1,
        "sizes=1000000G: too large",
    );
    let listed = object(run("bench --list --json"));
    for benchmark in listed["benchmarks"].as_array().unwrap() {
        let name = benchmark["name"].as_str().unwrap();
        for setting in column(&benchmark["settings"], "name") {
            let setting = format!("{}=1000000G", setting.as_str().unwrap());
            assert_fails(&format!("bench {name} --sim --set {setting}"), 1, &setting);
        }
    }
    let together = "bench pipeline --sim --set batch=64M --set batches=1M";
    assert_fails(together, 1, "too large");
}

#[test]
fn save_writes_the_json_while_the_table_is_printed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("results.json");
    let mut saving = command(["bench", "latency", "--sim", "--save"]);
    assert!(printed(saving.arg(&path).output().unwrap()).contains("4 KiB checked"));
    let saved: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    assert_eq!(saved, object(run("bench latency --sim --json")));
}

#[test]
#[cfg(target_os = "linux")]
fn a_run_can_be_held_to_one_cpu() {
    let report = object(run("bench latency --sim --json --cpus 1"));
    assert_eq!(report["machine"]["cpus"], 1);
    assert_eq!(report["rows"][0]["cpus"], 1);
}
