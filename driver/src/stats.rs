//! A task's use of CPU and memory, as often as Nomad asks for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use vigil::api::{self, Result};

use crate::driver::Driver;
use crate::grpc::Answers;
use crate::messages::{self, Cpu, Memory, Sample, Sampled, Stats, Usage};

/// Only the figures that the host gives are named as measured.
fn usage(now: api::Usage, busy_cores: Option<f64>, core_mhz: Option<f64>) -> Usage {
    let (percent, mhz) = (busy_cores.map(|cores| cores * 100.0), busy_cores.zip(core_mhz).map(|(a, b)| a * b));
    let cpu = [percent.map(|_| messages::CPU_PERCENT), mhz.map(|_| messages::CPU_TICKS)];
    let (bytes, peak) = (now.memory_bytes, now.memory_peak_bytes);
    let memory = [bytes.map(|_| messages::MEMORY_USAGE), peak.map(|_| messages::MEMORY_PEAK)];
    let [cpu, memory] = [cpu, memory].map(|fields| fields.into_iter().flatten().collect());
    Usage {
        cpu: Some(Cpu { percent: percent.unwrap_or(0.0), mhz: mhz.unwrap_or(0.0), measured: cpu }),
        memory: Some(Memory { usage: bytes.unwrap_or(0), peak: peak.unwrap_or(0), measured: memory }),
    }
}

pub async fn report(driver: Arc<Driver>, Sample { id, period }: Sample, to: Answers<Sampled>) -> Result<()> {
    let (task, period) = (driver.task(&id)?, messages::duration(period).unwrap_or(Duration::from_secs(1)));
    let mut before: Option<(u64, Instant)> = None;
    loop {
        let used = driver.latest(&task).await.map(|run| run.tree_usage).unwrap_or_default();
        let now = used.cpu_usec.map(|usec| (usec, Instant::now()));
        let busy_cores = std::mem::replace(&mut before, now).zip(now).and_then(|((then, since), (usec, _))| {
            Some(usec.checked_sub(then)? as f64 / since.elapsed().as_micros() as f64)
        });
        let usage = Some(usage(used, busy_cores, driver.settings().core_mhz));
        to.send(Sampled { stats: Some(Stats { id: id.clone(), time: messages::now(), usage }) }).await;
        tokio::time::sleep(period).await;
    }
}
