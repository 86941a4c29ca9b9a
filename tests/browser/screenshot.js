// Takes the README's picture: `node screenshot.js FILE`, with the variables that tests/run sets.

import { readFile } from "node:fs/promises";
import { join as joinPath } from "node:path";

import { Database } from "../js/support/database.js";
import { Server } from "../js/support/server.js";
import { User } from "../js/support/user.js";
import { Browser, fill, press, shows } from "./support/browser.js";
import { choose, join, lines, state } from "./support/inspector.js";
import { goTo } from "./support/suite.js";

const [server, browser] = [new Server({}, { postgres: true }), new Browser()];
await Promise.all([server.start(), browser.start()]);
const dev = JSON.parse(await readFile(joinPath(server.directory, ".belfry/dev.json"), "utf8"));
const database = await Database.open(server.dbUrl);
await database.query(`
  create table todos (id int primary key, owner text, title text, done boolean default false);
  alter table todos enable row level security;
  create policy own_todos on todos to authenticated using (owner = auth.jwt() ->> 'sub');
  alter publication supabase_realtime add table todos`);

const page = await goTo(
  await browser.open(`${dev.admin_url}/#token=${dev.admin_token}`),
  "inspector",
);
await join(page, { Tenant: "dev", Channel: "board", "User id": "ann", Table: "public.todos" });
await shows(state(page), "Joined");

const bob = await new User(server).room("board", { presence: { key: "bob" } }).join();
await bob.channel.track({ editing: 2 });
await bob.send("cursor", { x: 412, y: 96 });
await database.query("insert into todos values (1, 'ann', 'Ring the bell'), (2, 'bob', 'Oil it')");
await shows(lines(page, "change"), /INSERT/);
await bob.send("cursor", { x: 388, y: 140 });
await shows(lines(page, "broadcast"), /388/, /412/);
await database.query("update todos set done = true");
await shows(lines(page, "change"), /UPDATE/, /INSERT/);
await lines(page, "broadcast").first().click();

await choose(page, "Tool", "Explain");
await fill(page, { Row: "id=2" });
await press(page, "A change");
await page.getByText("The change does not arrive.").waitFor();
await page.mouse.move(0, 0);
await page.screenshot({ path: process.argv[2], fullPage: true });

await Promise.all([database.close(), bob.user.close(), browser.stop()]);
await server.stop();
process.exit();
