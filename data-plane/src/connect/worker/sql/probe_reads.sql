do $$
declare
  probes constant jsonb := current_setting('belfry.probes');
  -- As a variable, it lets the planner skip every other partition.
  written_at constant timestamp := now() at time zone 'utc';
  -- Slow policies leave the rest for later, so that each has nearly all of the statement's time.
  ends_at constant timestamptz := clock_timestamp() + interval '50 ms';
  probe record;
  answer jsonb;
  answers jsonb := '[]';
begin
  perform set_config('belfry.probes', '', true);
  insert into realtime.messages (id, topic, extension, private, inserted_at, updated_at)
  select stand_in.id, asked.topic, stand_in.extension, false, written_at, written_at
  from jsonb_to_recordset(probes) as asked (topic text, ids uuid[], extensions text[]),
       unnest(asked.ids, asked.extensions) as stand_in (id, extension);

  for probe in
    select * from jsonb_to_recordset(probes) as asked (topic text, claims text, headers text, ids uuid[])
  loop
    answer := null;
    begin
      perform from ({become_asker}) as became;
      answer := case when found then jsonb_build_object('seen', array(
        select extension from realtime.messages where id = any(probe.ids) and inserted_at = written_at
      )) else '"no_role"' end;
      -- Undoes the role, the claims, and whatever the policies have done.
      raise exception 'rolled back';
    exception when query_canceled or others then
      answer := coalesce(answer, jsonb_build_object('raised', array[sqlstate, sqlerrm]));
    end;
    answers := answers || jsonb_build_array(answer);
    exit when clock_timestamp() >= ends_at;
  end loop;
  perform set_config('belfry.answers', answers::text, true);
end $$;
select current_setting('belfry.answers')
