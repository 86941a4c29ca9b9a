//! One blocking Phoenix client, for scenarios that tell a story and are in no hurry.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};
use memchr::memmem;

use crate::server::Endpoint;
use crate::wire::{Decoder, Dialect, excerpt, websocket};

const READ_BYTES: usize = 16 * 1024;

pub(crate) struct Client {
    stream: TcpStream,
    decoder: Decoder,
    unread: VecDeque<Vec<u8>>,
}

impl Client {
    pub(crate) fn connect(endpoint: &Endpoint) -> Result<Self> {
        let stream = websocket::await_upgrade(endpoint.ask_for_upgrade()?)?;
        Ok(Self { stream, decoder: Decoder::new(Dialect::PhoenixText), unread: VecDeque::new() })
    }

    pub(crate) fn send(&mut self, frames: &[u8]) -> Result<()> {
        Ok(self.stream.write_all(frames)?)
    }

    pub(crate) fn next(&mut self) -> Result<Vec<u8>> {
        loop {
            if let Some(message) = self.unread.pop_front() {
                return Ok(message);
            }
            let (mut buffer, mut pongs) = ([0; READ_BYTES], Vec::new());
            let len = self.stream.read(&mut buffer).context("no message came")?;
            ensure!(len > 0, "the server dropped the connection");
            self.decoder.feed(&buffer[..len], &mut pongs, |message| {
                self.unread.push_back(message.to_vec());
                Ok(())
            })?;
            self.send(&pongs)?;
        }
    }

    /// Skips messages until one has `words`. An error on the way is a failure.
    pub(crate) fn wait_for(&mut self, words: &str) -> Result<()> {
        loop {
            let message = self.next().with_context(|| format!("while waiting for {words}"))?;
            let has = |words: &str| memmem::find(&message, words.as_bytes()).is_some();
            if has(words) {
                return Ok(());
            }
            ensure!(!has(r#""status":"error""#), "expected {words}, got {}", excerpt(&message));
        }
    }
}
