// A test with a server of its own, so that it may change limits or restart it beside other tests.

import { test } from "node:test";

import { Link } from "./link.js";
import { Server } from "./server.js";
import { User } from "./user.js";

const TIMEOUT_MS = 120_000;

/**
 * `scenario(name, [{ timings, tenant, postgres }], body)`. `tenant` holds settings to apply first.
 * `body` gets the `server` and these, whose results are cleaned up afterwards:
 *
 * - `connect(options)`: a new `User`
 * - `join(topic, config, options)`: a new user's subscribed `Room`
 * - `link()`: a `Link` to the server, whose `url` a user can be given
 */
export function scenario(name, ...rest) {
  const body = rest.pop();
  const [{ timings, tenant, postgres } = {}] = rest;

  test(name, { timeout: TIMEOUT_MS }, async (context) => {
    const server = new Server(timings, { postgres });
    const opened = [];
    const keep = (resource) => {
      opened.push(resource);
      return resource;
    };
    const connect = (options) => keep(new User(server, options));
    const join = (topic, config, options) => connect(options).room(topic, config).join();
    const link = async () => keep(await Link.open(server.url));

    const failures = [];
    const attempt = (step) => step().catch((failure) => failures.push(failure));
    await attempt(async () => {
      await server.start();
      if (tenant) await server.configure(tenant);
      await body({ server, connect, join, link });
    });
    await attempt(() => Promise.all(opened.map(async (resource) => resource.close())));
    await attempt(() => server.stop());
    if (failures.length > 0) {
      context.diagnostic(`The server's log:\n${server.log}`);
      throw failures[0];
    }
  });
}
