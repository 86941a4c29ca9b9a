// A bad network between a client and the server: a loopback TCP proxy that can slow down or fail.

import { once } from "node:events";
import { connect, createServer } from "node:net";

// Timers fire late on a busy machine. A throttled link makes up for this much, to keep its rate.
const CATCH_UP_MS = 100;

export class Link {
  url;

  #listener;
  #sockets = new Set();
  #bytesPerSecond = Infinity;
  #isCut = false;
  #isBlackHole = false;

  static async open(serverUrl) {
    const { hostname, port } = new URL(serverUrl);
    const link = new Link();
    link.#listener = createServer({ noDelay: true }, (client) => {
      if (link.#isCut) client.destroy();
      else link.#relay(client, connect({ host: hostname, port, noDelay: true }));
    });
    await once(link.#listener.listen(0, "127.0.0.1"), "listening");
    link.url = `http://127.0.0.1:${link.#listener.address().port}`;
    return link;
  }

  /** Limits how fast the server is read, so that the backlog builds up on its side. */
  throttle(bytesPerSecond) {
    this.#bytesPerSecond = bytesPerSecond;
  }

  /** Drops everything both ways from now on, and tells neither end. */
  blackHole() {
    this.#isBlackHole = true;
  }

  /** Breaks every connection, and new ones until `mend`. */
  cut() {
    this.#isCut = true;
    this.#sockets.forEach((socket) => socket.destroy());
  }

  mend() {
    this.#isCut = false;
  }

  close() {
    this.cut();
    this.#listener.close();
  }

  #relay(client, server) {
    this.#forward(client, server);
    this.#forward(server, client);
    let readAgainAt = 0;
    server.on("data", (chunk) => {
      const now = performance.now();
      const cost = (1000 * chunk.length) / this.#bytesPerSecond;
      readAgainAt = Math.max(readAgainAt, now - CATCH_UP_MS) + cost;
      if (readAgainAt <= now) return;
      server.pause();
      setTimeout(() => server.resume(), readAgainAt - now);
    });
  }

  #forward(from, to) {
    this.#sockets.add(from);
    from.on("data", (chunk) => this.#isBlackHole || to.write(chunk));
    // A reset is one more way to close, and "close" follows it.
    from.on("error", () => {});
    from.on("close", () => {
      this.#sockets.delete(from);
      if (!this.#isBlackHole) to.end();
    });
  }
}
