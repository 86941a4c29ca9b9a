//! One blocking Phoenix client, for scenarios that tell a story and are in no hurry.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};
use memchr::memmem;

use crate::server::Endpoint;
use crate::wire::websocket::{self, Opcode};
use crate::wire::{Decoder, Dialect, excerpt};

const READ_BYTES: usize = 16 * 1024;
const NORMAL_CLOSURE: u16 = 1000;

pub(crate) struct Client {
    stream: TcpStream,
    decoder: Decoder,
    unread: VecDeque<Vec<u8>>,
}

impl Client {
    pub(crate) fn connect(endpoint: &Endpoint) -> Result<Self> {
        Self::upgraded(endpoint.ask_for_upgrade()?)
    }

    /// All ask for their upgrade before any is awaited.
    pub(crate) fn connect_many(count: usize, endpoint: &Endpoint) -> Result<Vec<Self>> {
        let asked: Vec<_> = (0..count).map(|_| endpoint.ask_for_upgrade()).collect();
        asked.into_iter().map(|stream| Self::upgraded(stream?)).collect()
    }

    fn upgraded(asked: TcpStream) -> Result<Self> {
        let stream = websocket::await_upgrade(asked)?;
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

    pub(crate) fn send_close(&mut self) -> Result<()> {
        let mut frame = Vec::new();
        websocket::write_frame(&mut frame, Opcode::Close, &[&NORMAL_CLOSURE.to_be_bytes()]);
        self.send(&frame)
    }

    /// The server must answer [`Self::send_close`] in kind, and hang up.
    pub(crate) fn await_close(mut self) -> Result<()> {
        let mut rest = Vec::new();
        self.stream.read_to_end(&mut rest).context("the server did not hang up")?;
        ensure!(websocket::is_close(&rest), "a close was answered `{}`", excerpt(&rest));
        Ok(())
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
