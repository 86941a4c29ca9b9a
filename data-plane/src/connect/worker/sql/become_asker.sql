select set_config('request.jwt.claims', $1, true),
       set_config('request.jwt.claim.sub', coalesce($1::jsonb ->> 'sub', ''), true),
       set_config('request.jwt.claim.role', rolname, true),
       set_config('request.headers', $2, true),
       set_config('realtime.topic', $3, true),
       set_config('role', rolname, true)
from pg_catalog.pg_roles
where rolname::text = $1::jsonb ->> 'role' and not rolsuper and rolname <> session_user
