//! The jobs, timed and checked as `dev/peers/peers.py` does for the Python libraries.
#![forbid(unsafe_code)]

use std::fs::{self, File};
use std::hint::black_box;
use std::io::{self, Read, Seek, SeekFrom};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::json;

use crate::{HEADER, PIECE, Peer};

const MIB: usize = 1 << 20;
const PIECES: usize = 4096;
const FEWEST_TURNS: usize = 3;
const MOST_TURNS: usize = 25;
const SECONDS_PER_WAY: f64 = 0.3;
/// What one thread clears or compares.
const SHARE: usize = 128 * MIB;

pub fn run<P: Peer>(part: &str, mut file: &File) -> Result<()> {
    let mut peer = P::new(PIECE)?;
    let large = usize::try_from(file.metadata()?.len())?.saturating_sub(HEADER);
    ensure!(large >= PIECES * PIECE, "the file is too short");
    let mut data = Vec::new();
    if part == "timed" {
        file.seek(SeekFrom::Start(HEADER as u64))?;
        file.read_to_end(&mut data)?;
    }
    println!("{}", json!({ "about": peer.about()? }));
    io::stdin().read_line(&mut String::new())?;
    match part {
        "resident" => report("resident", P::ALLOC, || resident(&peer, 4 * large + MIB)),
        "timed" => {
            report("cold", P::ALLOC, || cold(&peer, large));
            report("warm", P::RECYCLE, || warm(&peer));
            peer = P::new(4 * MIB)?;
            ordinary(&mut peer, &data[..4 * MIB], "small");
            peer = P::new(PIECES * PIECE)?;
            pieces(&mut peer, &data[..PIECES * PIECE])?;
            peer = P::new(large)?;
            pinned(&mut peer, &data);
            ordinary(&mut peer, &data, "large");
            file_and_new(&mut peer, &data, file);
        }
        _ => bail!("there is no part {part:?}; there are: resident, timed"),
    }
    Ok(())
}

fn report(job: &str, way: &str, measure: impl FnOnce() -> Result<Vec<f64>>) {
    // cudarc panics if the driver lacks a call.
    let outcome = catch_unwind(AssertUnwindSafe(measure));
    let line = match outcome.unwrap_or_else(|_| Err(anyhow!("it panicked"))) {
        Ok(samples) => json!({ "job": job, "way": way, "samples": samples }),
        Err(error) => json!({ "job": job, "way": way, "error": format!("{error:#}") }),
    };
    println!("{line}");
}

fn time<R>(work: impl FnOnce() -> Result<R>) -> Result<(f64, R)> {
    let start = Instant::now();
    let result = black_box(work()?);
    Ok((start.elapsed().as_secs_f64(), result))
}

/// The times of the turns after one to warm up.
fn turns(mut turn: impl FnMut() -> Result<f64>) -> Result<Vec<f64>> {
    turn()?;
    let (start, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < FEWEST_TURNS
        || samples.len() < MOST_TURNS && start.elapsed().as_secs_f64() < SECONDS_PER_WAY
    {
        samples.push(turn()?);
    }
    Ok(samples)
}

/// Runs `each` on every item, the first on this thread, and says whether all gave `true`.
fn in_parallel<T: Send>(mut items: impl Iterator<Item = T>, each: fn(T) -> bool) -> bool {
    thread::scope(|scope| {
        let first = items.next();
        let rest = Vec::from_iter(items.map(|item| scope.spawn(move || each(item))));
        first.is_none_or(each) && rest.into_iter().all(|one| one.join().unwrap_or(false))
    })
}

fn clear(bytes: &mut [u8]) {
    in_parallel(bytes.chunks_mut(SHARE), |share| {
        share.fill(0);
        true
    });
}

fn check(got: &[u8], expected: &[u8]) -> Result<()> {
    let pairs = got.chunks(SHARE).zip(expected.chunks(SHARE));
    let same = got.len() == expected.len() && in_parallel(pairs, |(a, b)| a == b);
    ensure!(same, "the bytes are wrong");
    Ok(())
}

fn resident<P: Peer>(peer: &P, bytes: usize) -> Result<Vec<f64>> {
    let now = || -> Result<f64> {
        let status = fs::read_to_string("/proc/self/status")?;
        let mut words = status
            .split_whitespace()
            .skip_while(|&word| word != "VmRSS:");
        Ok(words.nth(1).context("no VmRSS")?.parse::<f64>()? * 1024.0)
    };
    let before = now()?;
    let mut pinned = peer.alloc(bytes)?;
    (P::bytes(&mut pinned)?.iter_mut().step_by(4096)).for_each(|byte| *byte = 1);
    black_box(&mut pinned);
    Ok(vec![now()? - before])
}

fn cold<P: Peer>(peer: &P, bytes: usize) -> Result<Vec<f64>> {
    // All are held to the end, so that none is recycled.
    let held = (0..FEWEST_TURNS).map(|_| time(|| peer.alloc(bytes)));
    let held = held.collect::<Result<Vec<_>>>()?;
    Ok(held.iter().map(|(seconds, _)| *seconds).collect())
}

fn warm<P: Peer>(peer: &P) -> Result<Vec<f64>> {
    const REPEATS: u32 = 100;
    turns(|| {
        let (seconds, ()) = time(|| (0..REPEATS).try_for_each(|_| peer.recycle(MIB)))?;
        Ok(seconds / f64::from(REPEATS))
    })
}

/// `source` is what the pinned buffer holds when the work starts, if it is read.
fn upload<P: Peer>(
    peer: &mut P,
    source: Option<&[u8]>,
    expected: &[u8],
    mut work: impl FnMut(&mut P) -> Result<()>,
) -> Result<Vec<f64>> {
    turns(|| {
        clear(peer.pinned()?);
        peer.pinned_up()?;
        if let Some(source) = source {
            peer.pinned()?.copy_from_slice(source);
        }
        let (seconds, ()) = time(|| work(peer))?;
        clear(peer.pinned()?);
        peer.pinned_down()?;
        check(peer.pinned()?, expected).map(|()| seconds)
    })
}

/// Puts `data` on the device, and clears the pinned buffer before each turn.
fn download<P: Peer>(
    peer: &mut P,
    data: &[u8],
    mut turn: impl FnMut(&mut P) -> Result<f64>,
) -> Result<Vec<f64>> {
    peer.pinned()?.copy_from_slice(data);
    peer.pinned_up()?;
    turns(|| {
        clear(peer.pinned()?);
        turn(peer)
    })
}

fn pinned<P: Peer>(peer: &mut P, data: &[u8]) {
    report("pinned_up", P::PINNED_UP, || {
        upload(peer, Some(data), data, P::pinned_up)
    });
    report("pinned_down", P::PINNED_DOWN, || {
        download(peer, data, |peer| {
            let (seconds, ()) = time(|| peer.pinned_down())?;
            check(peer.pinned()?, data).map(|()| seconds)
        })
    });
}

fn ordinary<P: Peer>(peer: &mut P, data: &[u8], size: &str) {
    for (way, work) in P::up() {
        report(&format!("{size}_up"), way, || {
            upload(peer, None, data, |peer| work(peer, data))
        });
    }
    let mut host = vec![0; data.len()];
    for (way, work) in P::down() {
        report(&format!("{size}_down"), way, || {
            download(peer, data, |peer| {
                clear(&mut host);
                let (seconds, ()) = time(|| work(peer, &mut host))?;
                check(&host, data).map(|()| seconds)
            })
        });
    }
}

fn file_and_new<P: Peer>(peer: &mut P, data: &[u8], file: &File) {
    for (way, work) in P::file() {
        report("file", way, || {
            upload(peer, None, data, |peer| work(peer, file))
        });
    }
    for (way, work) in P::down_new() {
        report("new_down", way, || {
            download(peer, data, |peer| {
                let (seconds, host) = time(|| work(peer))?;
                check(&host, data).map(|()| seconds)
            })
        });
    }
}

fn pieces<P: Peer>(peer: &mut P, data: &[u8]) -> Result<()> {
    // The data's first words give the order, so that every library has the same one.
    let (keys, _) = data.as_chunks::<8>();
    let shuffled = |keys: &[[u8; 8]]| {
        let mut order = Vec::from_iter(0..PIECES);
        order.sort_by_key(|&index| u64::from_ne_bytes(keys[index]));
        order.into_iter().map(|slot| slot * PIECE)
    };
    let offsets = Vec::from_iter(shuffled(keys).zip(shuffled(&keys[PIECES..])));
    let mut expected = vec![0; data.len()];
    for &(host, device) in &offsets {
        expected[device..][..PIECE].copy_from_slice(&data[host..][..PIECE]);
    }
    for (way, work) in peer.pieces(&offsets)? {
        report("pieces", way, || upload(peer, Some(data), &expected, work));
    }
    Ok(())
}
