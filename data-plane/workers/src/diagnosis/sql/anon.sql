-- The permissive policies of the table $1 for the command $2 that name no role. If some of them use
-- a function or a table that anon may not, only those.
with for_all as (
  select polname, exists (
    select from pg_depend
    where classid = 'pg_policy'::regclass and objid = p.oid and case refclassid
      when 'pg_proc'::regclass then not has_function_privilege('anon', refobjid, 'execute')
      when 'pg_class'::regclass then refobjid <> polrelid and not has_any_column_privilege('anon', refobjid, 'select')
    end
  ) as is_denied
  from pg_policy p
  where polrelid = $1::text::regclass and polpermissive and polroles = '{0}'
    and polcmd::text in ('*', case $2 when 'select' then 'r' else 'a' end)
)
select quote_ident(polname) from for_all
where is_denied or not exists (select from for_all where is_denied)
order by polname
