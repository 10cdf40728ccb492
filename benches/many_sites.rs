//! Compares a hit beside 100,000 armed sites with a hit on its own, and times the arming: `cargo bench`.

use std::process::Command;
use std::time::Instant;

use guestflow::{Config, Guest, Mechanism, Module, Probe, Tracer};

const SOURCE: &str = r#"
asm(".type idle, @function; idle: .rept 100000; inc %rdi; .endr; .size idle, . - idle");
__attribute__((noipa)) long busy(long value) { return value + 1; }
void _start(void) { for (long value = 0; value < 50000;) value = busy(value); }
"#;
const ROUNDS: usize = 5;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("guest.c"), SOURCE)?;
    let gcc = Command::new("gcc").current_dir(&folder).args(["-O1", "-nostdlib", "-static", "guest.c"]).status()?;
    assert!(gcc.success(), "gcc failed");

    // The seconds that arming takes, and those per hit.
    let measure = |sites: &[&str]| -> guestflow::Result<[f64; 2]> {
        let tracer = Tracer::new(&Config::new(Guest::new(folder.path().join("a.out"))))?;
        let started = Instant::now();
        tracer.add_module(
            &Module::new("bench")
                .probe(Probe::at_each(sites.iter().copied()).capture(["rdi", "rsi"]).mechanism(Mechanism::Trap)),
        )?;
        let arming = started.elapsed().as_secs_f64();
        let times = tracer
            .run()?
            .records(&guestflow::Filter::new())?
            .map(|record| Ok(record?.time_ns()))
            .collect::<guestflow::Result<Vec<_>>>()?;
        assert_eq!(times.len(), 50_000);
        Ok([arming, (times[times.len() - 1] - times[0]) as f64 / 1e9 / (times.len() - 1) as f64])
    };
    let rounds = (0..ROUNDS)
        .map(|_| Ok([measure(&["busy"])?, measure(&["busy", "idle+*"])?]))
        .collect::<guestflow::Result<Vec<_>>>()?;
    let median = |case: usize, figure: usize| {
        let mut values = Vec::from_iter(rounds.iter().map(|round| round[case][figure]));
        values.sort_by(f64::total_cmp);
        values[ROUNDS / 2]
    };
    let (alone, crowded) = (median(0, 1), median(1, 1));
    println!("arming 100,001 sites: {:.2} s", median(1, 0));
    println!("a hit: {:.2} us alone, {:.2} us beside them; ratio {:.2}", alone * 1e6, crowded * 1e6, crowded / alone);
    Ok(())
}
