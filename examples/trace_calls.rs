//! Traces one function of an ELF64 guest through the library:
//!
//! ```text
//! make -C images/zlib
//! cargo run --example trace_calls -- images/zlib/zlib.elf adler32
//! ```

use std::time::Duration;

use guestflow::{Config, Filter, Guest, Module, Phase, Probe, Ring, Tracer, VirtAddr, When};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, image, function] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: trace_calls GUEST.elf FUNCTION".into());
    };
    let mut config = Config::new(Guest::new(image));
    config.guest.ring = Ring::User;
    config.guest.timeout = Some(Duration::from_secs(10));
    let tracer = Tracer::new(&config)?;

    let probe = Probe::at(function).when(When::Call).capture(["args"]).capture_return(["retval"]).callback(|hit| {
        let rsp = hit.register("rsp").and_then(|rsp| rsp.as_u64()).ok_or("no rsp")?;
        let mut top = [0; 8];
        hit.read(VirtAddr(rsp), &mut top)?;
        hit.add("top_of_stack", u64::from_le_bytes(top));
        Ok(())
    });
    let module = tracer.add_module(&Module::new("calls").probe(probe).max_records(1000))?;

    // A module can be read and switched while the guest runs.
    let recording = std::thread::scope(|scope| {
        let run = scope.spawn(|| tracer.run());
        std::thread::sleep(Duration::from_millis(200));
        module.disable()?;
        println!("{} records after 200 ms", module.snapshot()?.record_count());
        module.enable()?;
        run.join().expect("the run does not panic")
    })?;

    for record in recording.records(&Filter::new().phase(Phase::Return))?.take(5) {
        let record = record?;
        let values = Vec::from_iter(record.arguments().map(|value| format!("{}={:?}", value.name, value.text())));
        println!("{function} took {} ns: {}", record.duration_ns().unwrap_or(0), values.join(" "));
    }
    Ok(())
}
