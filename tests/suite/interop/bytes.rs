//! `Bytes` and Arrow.

use arrow_buffer::{Buffer, ScalarBuffer};
use bytes::Bytes;
use cuda_pinned::{DeviceBuf, ErrorKind, PinnedBuf, Pool, Stream, register};
use cuda_pinned_rig::{Rig, data};

use crate::fixture::{BYTES, Flag, LEN, Owner, is_pinned, read, setup, values};
use crate::harness::Outcome;

cases![
    both(a_download_becomes_an_arrow_buffer_with_no_copy),
    both(the_last_clone_unregisters_and_drops_the_owner),
    both(the_last_clone_returns_a_block_to_its_pool),
    both(an_empty_buffer_becomes_an_aligned_empty_arrow_buffer),
    both(a_part_of_bytes_is_registered_in_place_and_uploaded),
];

fn a_download_becomes_an_arrow_buffer_with_no_copy(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let mut host = stream.upload(host, &dev)?.wait()?;
    host.fill(0);
    let host = stream.download(&dev, host)?.wait()?;
    let address = host.as_ptr();

    let column = ScalarBuffer::<u32>::from(Buffer::from(Bytes::from(host)));
    assert_eq!(column.as_ptr(), address);
    assert_eq!(column[..], values());
    assert!(is_pinned(rig, address)?);

    let (tail, front) = (column.slice(LEN - 10, 10), dev.slice(..10)?);
    drop(column);
    stream.scope(|s| s.upload(&tail, &front))?;
    assert_eq!(read(&stream, &front)?, values()[LEN - 10..]);
    Ok(())
}

fn the_last_clone_unregisters_and_drops_the_owner(rig: &Rig) -> Outcome {
    let dropped = Flag::default();
    let whole = Bytes::from(register(rig.device(), Owner::new(dropped.on_drop()))?);
    let (address, part) = (whole.as_ptr(), whole.slice(4..8));
    assert_eq!(whole.len(), BYTES);
    drop(whole);
    assert!(is_pinned(rig, address)? && !dropped.is_raised());
    assert_eq!(part[..], values()[1].to_ne_bytes());
    drop(part);
    assert!(!is_pinned(rig, address)? && dropped.is_raised());
    Ok(())
}

fn the_last_clone_returns_a_block_to_its_pool(rig: &Rig) -> Outcome {
    let pool = Pool::builder(rig.device()).limit(4 << 20).build()?;
    let bytes = Bytes::from(pool.alloc::<u8>(BYTES)?);
    pool.trim()?;
    assert!(pool.stats().pinned_bytes > 0);
    drop(bytes);
    pool.trim()?;
    assert_eq!(pool.stats().pinned_bytes, 0);
    Ok(())
}

fn an_empty_buffer_becomes_an_aligned_empty_arrow_buffer(rig: &Rig) -> Outcome {
    let empty: PinnedBuf<f64> = cuda_pinned::alloc(rig.device(), 0)?;
    assert!(ScalarBuffer::<f64>::from(Buffer::from(Bytes::from(empty))).is_empty());
    Ok(())
}

fn a_part_of_bytes_is_registered_in_place_and_uploaded(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, BYTES)?);
    let message = Bytes::from(data::random::<u8>(BYTES + 3, 1));
    let body = register(gpu, message.slice(3..))?;
    assert_eq!(body.as_ptr(), message[3..].as_ptr());
    assert!(is_pinned(rig, body.as_ptr())?);

    let too_short = stream.upload(body, dev.slice(1..)?);
    let body = crate::fixture::refused(too_short, ErrorKind::LengthMismatch);
    let body = stream.upload(body, &dev)?.wait()?.unregister()?;
    assert_eq!(read(&stream, &dev)?, body[..]);
    assert!(!is_pinned(rig, body.as_ptr())?);
    Ok(())
}
