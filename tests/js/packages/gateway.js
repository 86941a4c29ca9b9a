// Routes as the gateway of a self-hosted Supabase does: by prefix, to the container's name.

import { once } from "node:events";
import { createServer, request } from "node:http";
import { connect } from "node:net";
import { pipeline } from "node:stream";

const HOST = "realtime-dev.supabase-realtime:4000";

const route = (url) =>
  url.replace(/^\/realtime\/v1\/api\//, "/api/").replace(/^\/realtime\/v1\//, "/socket/");

export class Gateway {
  url;
  #server;

  /** To a server on loopback. */
  static async start(port) {
    const server = createServer((inbound, outbound) => {
      const headers = { ...inbound.headers, host: HOST };
      const options = { port, method: inbound.method, path: route(inbound.url), headers };
      const passed = request({ host: "127.0.0.1", ...options }, (answer) =>
        answer.pipe(outbound.writeHead(answer.statusCode, answer.headers)),
      );
      pipeline(inbound, passed, (error) => error && outbound.destroy());
    });
    server.on("upgrade", (inbound, client) => {
      const headers = Object.entries({ ...inbound.headers, host: HOST });
      const lines = headers.map(([name, value]) => `${name}: ${value}\r\n`).join("");
      const upstream = connect(port, "127.0.0.1");
      upstream.write(`GET ${route(inbound.url)} HTTP/1.1\r\n${lines}\r\n`);
      pipeline(client, upstream, client, () => {});
    });
    await once(server.listen(0, "127.0.0.1"), "listening");
    const gateway = new Gateway();
    gateway.#server = server;
    gateway.url = `http://127.0.0.1:${server.address().port}`;
    return gateway;
  }

  close() {
    this.#server.close();
  }
}
