do $$
declare
  principals constant jsonb := current_setting('belfry.principals');
  -- As a variable, it lets the planner skip every other partition.
  utc_now constant timestamp := now() at time zone 'utc';
  -- The rest are left for later, so that the first need not wait for them.
  ends_at constant timestamptz := clock_timestamp() + interval '50 ms';
  -- A plan keeps what an immutable function gave for the principal before.
  replans constant boolean := current_setting('belfry.replans');
  principal record;
  answer jsonb;
  answers jsonb := '[]';
begin
  perform set_config('belfry.principals', '', true);
  if not replans then
    -- Those of another role may have skipped a check of its rights.
    discard plans;
    perform set_config('plan_cache_mode', 'force_generic_plan', true);
  end if;
  for principal in
    select * from jsonb_to_recordset(principals)
      as given (topic text, claims text, headers text, ids text[], extensions text[])
  loop
    answer := null;
    begin
      if replans then
        discard plans;
      end if;
      {insert_probe_rows};
      perform from ({become_principal}) as became;
      answer := case when found then jsonb_build_object('seen', array({select_probe_rows}))
                     else '"no_role"' end;
      -- Undoes the rows, the role, the claims, and whatever the policies have done.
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
