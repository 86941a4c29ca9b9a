// A reverse proxy that serves an admin port under a path, as nginx does with a trailing slash.

import { once } from "node:events";
import { createServer, request } from "node:http";

const PREFIX = "/tools/belfry";

export class ReverseProxy {
  /** What it does with a WebSocket: `pass`, `strip` its upgrade, or `hold` it unanswered. */
  sockets = "pass";
  /** The paths that were asked for outside its prefix. */
  strays = [];
  /** How many WebSockets it has been asked for. */
  upgrades = 0;

  #port;
  #upgraded = new Set();
  #server = createServer((asked, answer) => this.#forward(asked, answer));

  /** Resolves with the console's address. */
  async start(adminUrl) {
    this.#port = new URL(adminUrl).port;
    this.#server.on("upgrade", (asked, socket) => this.#upgrade(asked, socket));
    await once(this.#server.listen(0, "127.0.0.1"), "listening");
    return `http://127.0.0.1:${this.#server.address().port}${PREFIX}/`;
  }

  /** Breaks every WebSocket. */
  cut() {
    this.#upgraded.forEach((socket) => socket.destroy());
    this.#upgraded.clear();
  }

  stop() {
    this.cut();
    this.#server.close();
    this.#server.closeAllConnections();
  }

  #ask({ method, url }, headers) {
    const path = url.slice(PREFIX.length);
    return request({ host: "127.0.0.1", port: this.#port, method, path, headers, agent: false });
  }

  #forward(asked, answer) {
    if (!asked.url.startsWith(`${PREFIX}/`)) {
      this.strays.push(asked.url);
      return answer.writeHead(404).end();
    }
    const onward = this.#ask(asked, asked.headers).on("error", () => answer.destroy());
    onward.on("response", (got) => got.pipe(answer.writeHead(got.statusCode, got.headers)));
    asked.pipe(onward);
  }

  #upgrade(asked, socket) {
    this.upgrades++;
    this.#upgraded.add(socket.on("error", () => socket.destroy()));
    if (this.sockets === "hold") return;
    const headers = { ...asked.headers };
    if (this.sockets === "strip") {
      delete headers.upgrade;
      headers.connection = "close";
    }
    const onward = this.#ask(asked, headers).on("error", () => socket.destroy());
    onward.on("response", (got) => socket.end(headOf(got.resume())));
    onward.on("upgrade", (got, member, early) => {
      this.#upgraded.add(member.on("error", () => socket.destroy()));
      socket.write(headOf(got));
      socket.write(early);
      socket.pipe(member).pipe(socket);
    });
    onward.end();
  }
}

function headOf({ statusCode, statusMessage, headers }) {
  const lines = Object.entries(headers).map(([name, value]) => `${name}: ${value}\r\n`);
  return `HTTP/1.1 ${statusCode} ${statusMessage}\r\n${lines.join("")}\r\n`;
}
