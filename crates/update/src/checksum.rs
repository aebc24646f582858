//! Moving bytes while taking their SHA-256, which names builds, packages and files.

use std::io::{self, Read, Write};

use anyhow::ensure;
use futures_util::{Stream, TryStreamExt};
use ring::digest::{Context, SHA256};

const BUFFER_BYTES: usize = 256 << 10;

/// For one that becomes part of a path.
pub fn is_well_formed(checksum: &str) -> bool {
    checksum.len() == 64 && hex::decode(checksum).is_ok()
}

/// Returns the checksum of what it copied.
pub fn copy(mut from: impl Read, mut to: impl Write) -> io::Result<String> {
    let (mut buffer, mut content) = (vec![0; BUFFER_BYTES], Context::new(&SHA256));
    while let count @ 1.. = from.read(&mut buffer)? {
        content.update(&buffer[..count]);
        to.write_all(&buffer[..count])?;
    }
    Ok(hex::encode(content.finish()))
}

pub fn of(from: impl Read) -> io::Result<String> {
    copy(from, io::sink())
}

pub async fn receive(
    chunks: impl Stream<Item = anyhow::Result<Vec<u8>>>,
    mut to: impl Write,
    wanted: &str,
) -> anyhow::Result<()> {
    let (mut chunks, mut content) = (std::pin::pin!(chunks), Context::new(&SHA256));
    while let Some(data) = chunks.try_next().await? {
        content.update(&data);
        to.write_all(&data)?;
    }
    ensure!(hex::encode(content.finish()) == wanted, "what arrived does not match its checksum");
    Ok(())
}
