// The name server of an isolated network. It knows IPv4 addresses only.

import assert from "node:assert/strict";
import { createSocket } from "node:dgram";
import { once } from "node:events";

const HEADER_BYTES = 12;
const TYPE_A = 1;
const [FOUND, NO_SUCH_NAME] = [0x8180, 0x8183];

export class Dns {
  /** From names to addresses. */
  records = new Map();
  /** Every name that was asked for. */
  asked = [];
  /** While true, questions get no answer at all. */
  isSilent = false;

  #socket = createSocket("udp4");

  async start() {
    assert.ok(
      process.env.BELFRY_TEST_ISOLATED,
      "Run this through tests/chart/isolated, or tests/run",
    );
    this.#socket.on("message", (query, { port, address }) => {
      const answer = this.#answer(query);
      if (!this.isSilent) this.#socket.send(answer, port, address);
    });
    await once(this.#socket.bind(53, "127.0.0.1"), "listening");
    return this;
  }

  stop() {
    this.#socket.close();
  }

  #answer(query) {
    const labels = [];
    let at = HEADER_BYTES;
    for (; query[at] > 0; at += query[at] + 1) {
      labels.push(query.toString("ascii", at + 1, at + 1 + query[at]));
    }
    const name = labels.join(".");
    const address = this.records.get(name);
    this.asked.push(name);

    const question = Buffer.from(query.subarray(0, at + 5));
    question.writeUInt16BE(address ? FOUND : NO_SUCH_NAME, 2);
    if (!address || query.readUInt16BE(at + 1) !== TYPE_A) return question;
    question.writeUInt16BE(1, 6);
    // The question's name, A, IN, no time to live, four bytes.
    const record = [0xc0, HEADER_BYTES, 0, TYPE_A, 0, 1, 0, 0, 0, 0, 0, 4];
    return Buffer.concat([question, Buffer.from([...record, ...address.split(".").map(Number)])]);
  }
}
