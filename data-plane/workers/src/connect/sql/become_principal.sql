select set_config('request.jwt.claims', $1, true),
       set_config('request.jwt.claim.sub', coalesce($1::jsonb ->> 'sub', ''), true),
       set_config('request.jwt.claim.role', rolname, true),
       set_config('request.headers', $2, true),
       set_config('realtime.topic', $3, true),
       -- The database's own, which may have changed since this connection opened, or be hidden by db_user's.
       (select set_config('search_path', concat_ws(', ', substr(setting, length('search_path=') + 1), nullif(current_setting('search_path'), '')), true)
        from pg_catalog.pg_db_role_setting join pg_catalog.pg_database d on d.oid = setdatabase, unnest(setconfig) setting
        where setrole = 0 and datname = current_database() and starts_with(setting, 'search_path=')),
       set_config('role', rolname, true)
from pg_catalog.pg_roles
where rolname::text = $1::jsonb ->> 'role' and not rolsuper and rolname <> session_user
