//! Drover's own parsers, on sound input that is then spoilt at random. Each may refuse it, but none may panic.
//! `FUZZ_ROUNDS` makes a longer run.

use std::io::{Read, Write};

use drover_model::schedule::Schedule;
use drover_model::target::Target;
use drover_model::{Timestamp, crontab, queue_file};
use drover_schema::{Captured, Hello, Instruct, Reinstruct, message};
use fastrand::Rng;
use thrift::protocol::TMessageType;

/// What sits at the edges of some rule.
#[rustfmt::skip]
const PIECES: [&str; 36] = [
    "\0", "\u{feff}", "\r\n", "\n", "\t", " ", "　", "你", "İ", "\"", "'", "\\", "(", ")", "*", "/", "-", ",", "%", "=", "!", "@", "#",
    ":", "[", "{", "&a ", "*a", "0", "-1", "60", "255", "4294967295", "99999999999999999999", " not ", "\x7f\x7f\x7f\x7f",
];

fn spoil(random: &mut Rng, samples: &[Vec<u8>]) -> Vec<u8> {
    let mut bytes = random.choice(samples).unwrap().clone();
    for _ in 0..random.usize(1..=4) {
        let start = random.usize(..=bytes.len());
        let span = start..(start + random.usize(..8)).min(bytes.len());
        let other = random.choice(samples).unwrap();
        let from = random.usize(..other.len());
        let piece = match random.u8(..6) {
            0 => Vec::new(),
            1 => span.clone().map(|_| random.u8(..)).collect(),
            2 => bytes[span.clone()].repeat(random.usize(2..300)),
            3 => other[from..(from + random.usize(..40)).min(other.len())].into(),
            _ => random.choice(PIECES).unwrap().into(),
        };
        bytes.splice(span, piece);
    }
    bytes
}

/// `parse` returns whether it took the input. It must take every sample, and both take and refuse some of the rest.
fn fuzz(samples: &[impl AsRef<[u8]>], parse: impl Fn(&[u8]) -> bool) {
    let samples: Vec<Vec<u8>> = samples.iter().map(|sample| sample.as_ref().into()).collect();
    samples.iter().for_each(|sample| assert!(parse(sample), "{}", sample.escape_ascii()));
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(3000, |rounds| rounds.parse().unwrap());
    let (mut random, mut taken) = (Rng::with_seed(9), 0);
    for _ in 0..rounds {
        let input = spoil(&mut random, &samples);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| parse(&input)));
        taken += usize::from(outcome.unwrap_or_else(|_| panic!("it panicked on {}", input.escape_ascii())));
    }
    assert!(0 < taken && taken < rounds, "{taken} of {rounds}");
}

fn fuzz_text(samples: &[&str], parse: impl Fn(&str) -> bool) {
    fuzz(samples, |bytes| parse(&String::from_utf8_lossy(bytes)));
}

#[test]
fn targets() {
    let samples = [
        "web-* and not (env=prod or 10.1.0.0/16), db-?",
        r#"fact.cpu_model="*Xeon Gold*" and is:online"#,
        "fe80::1/64, rack!=a*",
    ];
    fuzz_text(&samples, |text| text.parse::<Target>().is_ok());
}

#[test]
fn cron_rules() {
    let samples = ["30 2 * * 1-5", "*/15 0-23/2 1,15 jan-jun sun", "@weekly", "0 0 12 29 2 *"];
    fuzz_text(&samples, |text| {
        let Ok(schedule) = Schedule::new(text, Some("America/New_York")) else { return false };
        let start = Timestamp(1_804_900_000_000);
        let times: Vec<_> = [start].into_iter().chain(schedule.firings(start).take(3)).collect();
        assert!(times.is_sorted_by(|earlier, later| earlier < later) && !schedule.words().is_empty());
        true
    });
}

#[test]
fn crontabs() {
    let samples = [
        "CRON_TZ=Asia/Shanghai\nPATH = \"/bin\"\n# note\n30 2 * * * root backup \\% now%in\n@reboot www 启动\n",
    ];
    fuzz_text(&samples, |text| {
        [false, true]
            .iter()
            .flat_map(|has_users| crontab::parse(text, *has_users))
            .all(|(_, line)| line.is_ok())
    });
}

#[test]
fn queue_files() {
    let samples = [
        "name: deploy\nsteps:\n  - {id: a, target: ci-1, run: make}\n  - {id: b, target: \"web-*\", run: ./ship, needs: [a], batch: \"1,25%\", max_failures: \"0\"}\n  - {id: c, target: {step: b}, run: ./undo, needs: [b], when: failure, retries: 2}\n",
        r#"{"for_each": {"target": "env=prod", "batch": "1,5%"}, "steps": [{"id": "a", "module": "reboot"}, {"id": "b", "confirm": true, "needs": ["a"]}]}"#,
    ];
    fuzz_text(&samples, |text| queue_file::parse(text).is_ok_and(|spec| spec.check().is_ok()));
}

#[test]
fn frames() {
    let instruct = Instruct {
        id: Some("a.0".into()),
        param: Some([("command".into(), "true".into())].into()),
        slot: Some(Default::default()),
        ..Instruct::default()
    };
    let result = Reinstruct {
        ins: Some(instruct.clone()),
        stdout: Some(Captured { head: b"ab".into(), tail: b"yz".into(), total: 26 }),
        ..Reinstruct::default()
    };
    let samples = [
        message::with_value("instructionInvokeAsync", TMessageType::Call, 1, &vec![instruct]),
        message::with_value("dataTransport", TMessageType::Call, 2, &result),
        message::with_value(
            "hello",
            TMessageType::Call,
            3,
            &Hello { earlier_sessions: vec!["a".into()], ..Hello::default() },
        ),
    ];
    // The link has taken the length off by then.
    fuzz(&samples.each_ref().map(|framed| &framed[4..]), |frame| {
        message::header(frame).map(|header| message::resequenced(frame, &header.name, 9)).is_ok()
            && [
                message::value::<Vec<Instruct>>(frame, 1).is_ok(),
                message::value::<Reinstruct>(frame, 1).is_ok(),
                message::value::<Hello>(frame, 1).is_ok(),
            ]
            .contains(&true)
    });
}

#[test]
fn manifests_and_packages() {
    let manifest = "name = 'm'\nversion = '1.0'\nlanguage = 'shell'\n[params.free]\ntype = 'integer'\ndefault = 40\n[tasker]\nrule = '@daily'\n";
    fuzz_text(&[manifest], |text| {
        drover_package::parse_manifest(text).is_ok_and(|manifest| manifest.fill(&Default::default()).is_ok())
    });

    let folder = tempfile::tempdir().unwrap();
    for (name, text) in
        [("module.toml", manifest), ("worker.sh", "true"), ("tasker.sh", "true"), (&"long".repeat(30), "")]
    {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let mut archive = Vec::new();
    flate2::read::GzDecoder::new(&drover_package::pack(folder.path()).unwrap()[..])
        .read_to_end(&mut archive)
        .unwrap();
    fuzz(&[archive], |archive| {
        // With sound checksums, or nearly every change would be refused at the first of them.
        let mut archive = archive.to_vec();
        for header in
            archive.as_chunks_mut::<512>().0.iter_mut().filter(|block| block[257..].starts_with(b"ustar"))
        {
            header[148..156].fill(b' ');
            let sum = format!("{:06o}\0", header.iter().map(|byte| u32::from(*byte)).sum::<u32>());
            header[148..155].copy_from_slice(sum.as_bytes());
        }
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
        packed.write_all(&archive).unwrap();
        drover_package::inspect(&packed.finish().unwrap()).is_ok()
    });
}
