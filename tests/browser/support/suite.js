// The tests of one file share a browser and a server, and run in turn.

import { after, afterEach, before } from "node:test";

import { Database } from "../../js/support/database.js";
import { Server } from "../../js/support/server.js";
import { User } from "../../js/support/user.js";
import { until } from "../../js/support/wait.js";
import { Browser } from "./browser.js";

/** Fast enough that rates and samples show within a test. */
const TIMINGS = { heartbeat: 100, rate_tick: 500 };

/** Call it inside `describe`. `connect(options)` gives a supabase-js `User` for one test. */
export function useBrowser(server) {
  const [browser, users] = [new Browser(), []];
  before(() => Promise.all([browser.start(), server.start()]));
  afterEach(async () => {
    await Promise.all(users.splice(0).map((user) => user.close()));
    await browser.closeWindows();
  });
  after(() => Promise.all([browser.stop(), server.stop()]));
  const connect = (options, at = server) => users[users.push(new User(at, options)) - 1];
  return { browser, connect };
}

/** The same with `belfry dev`. `open(place)` follows the link that it prints, then goes there. */
export function useDev({ postgres = false } = {}) {
  const server = new Server(TIMINGS, { postgres });
  const { browser, connect } = useBrowser(server);
  const link = async () => {
    const printed = () => server.stdout.match(/.*^ {2}Console +(\S+)\n/ms);
    return (await until("the console's link", printed, () => server.stdout))[1];
  };
  const open = async (place, options) => goTo(await browser.open(await link(), options), place);
  const sql = async (...query) => {
    const database = await Database.open(server.dbUrl);
    return database.query(...query).finally(() => database.close());
  };
  return { server, browser, connect, link, open, sql };
}

/** Once a signed-in link has done its work. */
export async function goTo(page, place) {
  await page.getByRole("navigation").waitFor();
  if (place) await page.evaluate((hash) => void (location.hash = hash), `#/${place}`);
  return page;
}
