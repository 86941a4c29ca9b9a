-- A function that only Belfry calls, and that stores nothing. It is made whenever it is missing, and
-- takes a new name when it changes, so that two releases can share a database. It runs with the
-- caller's rights, and lets nobody do more than with `set role` itself.

-- Executes a prepared statement once for each pair of claims and input. One pair's error is its own,
-- and whatever it has set is reset. Its locks stay, since they tell the caller what it has read. With `replans`, it also gets no plan that was made for
-- another pair, since a plan keeps the result of each immutable function in it.
--
-- It stops early after a quarter of the statement's time, so that a pair that is cancelled has had
-- the rest to itself, and the caller asks again for those that are left.
create or replace function realtime.belfry_check(role_name text, prepared text, replans boolean, claims text[], inputs text[])
returns table (who integer, answer text[], failure text, seconds float8) language plpgsql set role = none as $$
declare
  began_at timestamptz := pg_catalog.clock_timestamp();
  stops_at timestamptz := began_at + pg_catalog.current_setting('statement_timeout')::interval / 4;
  ended_at timestamptz;
  definition text;
  executed text := prepared;
  time_zone text := pg_catalog.current_setting('timezone');
  path text := pg_catalog.current_setting('search_path');
  timeout text := pg_catalog.current_setting('statement_timeout');
  pair record;
  settings text;
begin
  if replans then
    select statement into definition from pg_catalog.pg_prepared_statements where name = prepared;
  end if;
  for pair in select * from rows from (pg_catalog.unnest(claims), pg_catalog.unnest(inputs)) with ordinality as pairs (identity, input, n) loop
    who := pair.n;
    answer := null;
    failure := null;
    begin
      if replans then
        discard plans;
        -- A copy, parsed as the caller: the role may not use every schema that the statement names.
        settings := 'belfry_copy_' || pg_catalog.replace(pg_catalog.gen_random_uuid()::text, '-', '');
        execute pg_catalog.replace(definition, prepared, settings);
        executed := settings;
      end if;
      -- An assignment costs less than `perform`.
      settings := pg_catalog.set_config('role', role_name, true) || pg_catalog.set_config('request.jwt.claims', pair.identity, true);
      execute pg_catalog.format('execute %I(%L)', executed, pair.input) into answer;
      reset all;
      settings := pg_catalog.set_config('role', 'none', true) || pg_catalog.set_config('timezone', time_zone, true)
        || pg_catalog.set_config('search_path', path, true) || pg_catalog.set_config('statement_timeout', timeout, true);
    exception when query_canceled or assert_failure or others then
      answer := null;
      failure := sqlstate;
    end;
    if executed <> prepared then
      execute pg_catalog.format('deallocate %I', executed);
      executed := prepared;
    end if;
    ended_at := pg_catalog.clock_timestamp();
    seconds := pg_catalog.date_part('epoch', ended_at - began_at);
    began_at := ended_at;
    return next;
    exit when ended_at > stops_at;
  end loop;
end $$;
